"""Learns a tokenizer in Kimi's format."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from kdtree_jax.errors import UserError
from kdtree_jax.text.files import CONFIG_FILE, VOCABULARY_FILE
from kdtree_jax.text.tiktoken_vocabulary import SPLIT_PATTERN, Vocabulary

_SPECIAL_TOKENS = ("[EOS]", "[MASK]")  # the last ids of the vocabulary
_SAMPLE_FILES = 1000


def write_tokenizer(texts: Sequence[str], vocab_size: int, folder: Path) -> None:
    """All 256 bytes, then merges learnt from the texts' ASCII, then the special tokens."""
    merges = vocab_size - 256 - len(_SPECIAL_TOKENS)
    alphabet = [chr(code) for code in range(128)]
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(SPLIT_PATTERN), "isolated"
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + max(merges, 0), initial_alphabet=alphabet, show_progress=False
    )
    sample = texts[:: max(1, len(texts) // _SAMPLE_FILES)]
    model.train_from_iterator((text.encode("ascii", "ignore").decode() for text in sample), trainer)
    ranks = model.get_vocab()
    merged = [token.encode() for token in sorted(ranks, key=ranks.__getitem__) if len(token) > 1]
    if len(merged) != merges:
        raise UserError(f"the data cannot fill a vocab_size of {vocab_size} (at least 258)")

    Vocabulary([bytes([byte]) for byte in range(256)] + merged).write(folder / VOCABULARY_FILE)
    special = enumerate(_SPECIAL_TOKENS, 256 + merges)
    added = {token_id: {"content": name, "special": True} for token_id, name in special}
    config = {"added_tokens_decoder": added, "eos_token": _SPECIAL_TOKENS[0]}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")

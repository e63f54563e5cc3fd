"""A tokenizer.json: the `tokenizers` library encodes, and we work out each token's bytes."""

import json
import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.text.tokenizer import Control

_MARKUP = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_SENTENCEPIECE = ["Replace", "ByteFallback", "Fuse"]


class JsonVocabulary:
    """Byte-level BPE, as Qwen3 and Llama 3 have, or SentencePiece's, as Llama 2 has."""

    def __init__(self, path: Path) -> None:
        file = Fields.read(path)
        model = file.section("model")
        model.only("type", "BPE")  # the other kinds can turn plain text into a control token
        for key in ("continuing_subword_prefix", "end_of_word_suffix"):
            model.only(key, "")
        spell, self.strips_first_space = _read_decoder(file)
        added = file.sections("added_tokens", ())
        self.controls = {
            token.string("content"): read_control(token, token.integer("id", low=0))
            for token in added
            if _is_control(token)
        }

        marked = [{**token.values, "special": _is_control(token)} for token in added]
        changes = {"added_tokens": marked, "truncation": None, "padding": None}
        source = json.dumps({**file.values, **changes, "model": {**model.values, "dropout": None}})
        self._opening = self._later = _library_tokenizer(source, path)
        # This scheme gives a space only to the piece that opens the text.
        if (only_first := '"prepend_scheme": "first"') in source:
            never = source.replace(only_first, '"prepend_scheme": "never"')
            self._later = _library_tokenizer(never, path)

        spelled = {i: spell(token) for token, i in model.section("vocab").values.items()}
        spelled |= {token.integer("id", low=0): token.string("content").encode() for token in added}
        if sorted(spelled) != list(range(len(spelled))):
            raise UserError(f"{path} is damaged: its token ids skip a number")
        self.tokens = [spelled[token_id] for token_id in range(len(spelled))]
        sample = self._opening.encode("a")
        leading = takewhile(bool, sample.special_tokens_mask)
        self.leading_ids = tuple(sample.ids[: len(list(leading))])

    def spell_unnamed(self, token_id: int) -> bytes:
        return b""  # as in the library; Qwen3's head is padded past its vocabulary

    def encode(self, text: str, *, opening: bool = True) -> list[int]:
        library = self._opening if opening else self._later
        # The library's `encode` holds the interpreter, so a long text would pause every stream.
        return library.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _is_control(token: Fields) -> bool:
    """Markup such as Qwen3's <think> is not marked special, but steers the model all the same."""
    if not (content := token.string("content")):
        raise token.error("content", "is empty")
    return token.boolean("special", False) or bool(_MARKUP.fullmatch(content))


def read_control(token: Fields, token_id: int) -> Control:
    return Control(token_id, token.boolean("lstrip", False), token.boolean("rstrip", False))


def _library_tokenizer(source: str, path: Path) -> Any:
    import tokenizers  # Kimi's tokenizer does not need it

    try:
        library = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # it raises nothing narrower
        reason = re.sub(r" at line \d+ column \d+", "", str(error))  # of our copy, not the file
        raise UserError(f"the tokenizers library cannot read {path}: {reason}") from None
    library.encode_special_tokens = True  # as text
    return library


def _read_decoder(file: Fields) -> tuple[Callable[[str], bytes], bool]:
    """How a token spells its bytes, and whether a text's first space is the encoder's own."""
    decoder = file.section("decoder")
    steps = decoder.sections("decoders", ()) or [decoder]
    kinds = [step.string("type") for step in steps]
    if kinds == ["ByteLevel"]:
        return _byte_level, False
    if kinds not in (_SENTENCEPIECE, [*_SENTENCEPIECE, "Strip"]):
        problem = f"is {' + '.join(kinds)}; only byte-level and SentencePiece ones are supported"
        raise file.error("decoder", problem)
    steps[0].only("pattern", {"String": "▁"})
    steps[0].only("content", " ")
    for strip in steps[3:]:
        for key, value in {"content": " ", "start": 1, "stop": 0}.items():
            strip.only(key, value)
    return _sentencepiece, "Strip" in kinds


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:  # a control token, which is spelled as it reads
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

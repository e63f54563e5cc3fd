"""A one-layer model with dummy weights, and the tokenizer, template and context of a real one."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.config import EngineConfig
from kdtree_jax.loading.locate import load_tokenizer, locate
from kdtree_jax.text.files import TOKENIZER_FILES

_SHAPES = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000,
}


@contextmanager
def stand_in(args: argparse.Namespace) -> Iterator[EngineConfig]:
    """Preparing a request takes the same work as for `--model`, whose weights are never read."""
    tokenizer = load_tokenizer(args.model)
    context = args.max_model_len or kimi_share.CONTEXT
    config = _SHAPES | {
        "vocab_size": tokenizer.vocab_size,
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": context,
    }
    source = locate(args.model).folder
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for name in TOKENIZER_FILES:
            if (source / name).exists():
                shutil.copy(source / name, folder)
        options = {
            "model": folder,
            "load_format": "dummy",
            "tree_budget": 0,
            "max_num_seqs": 2,
            "max_model_len": context,
        }
        yield make_config(argparse.Namespace(**vars(args) | options))

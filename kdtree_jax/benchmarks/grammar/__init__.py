"""What a JSON schema costs. `rounds` times Kimi K2.6 as rank 0 of 8, on dummy weights and mocked
collectives. `masks` times the host's masks alone. `copy` measures a real model's acceptance as it
copies records into JSON."""

import argparse
from collections.abc import Iterator
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.grammar import copying, masks, rounds
from kdtree_jax.benchmarks.pretrained import MODEL

_CASES = {"rounds": rounds.run, "masks": masks.run, "copy": copying.run}


def add_flags(parser: argparse.ArgumentParser) -> None:
    kimi_share.add_flags(parser, tree_budget=7, max_model_len=4096, max_cache_tokens=32 * 4096)
    add = parser.add_argument
    add("--case", choices=list(_CASES), default="rounds")
    add("--tokenizer", metavar="FOLDER", help="the vocabulary, if the model has none")
    add("--batch-size", type=int, default=1, help="rounds: requests at once")
    add("--temperature", type=float, default=0.0, help="rounds: above 0, with a top-p of 0.95")
    add("--repeats", type=int, default=3, help="rounds: the median counts")
    add("--max-tokens", type=int, default=200)
    add("--copy-model", default=MODEL, help="copy: a chat model, which gets ngram as its drafter")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    return _CASES[args.case](args)

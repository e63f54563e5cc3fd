"""The HTTP server on loopback: its speed against LLM's, and what mixed traffic leaves behind."""

import argparse
from collections.abc import Iterator
from typing import Any

_CASES = "streams", "mixed"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", nargs="+", choices=_CASES, default=["streams"])
    add("--max-tokens", type=int, help="default: 512 in a stream, and up to 16 in mixed traffic")
    add("--streams", type=int, default=32)
    add("--waves", type=int, default=2, help="requests that each stream makes, one after another")
    add("--repeats", type=int, default=5, help="of the streams; the median counts")
    add("--num-requests", type=int, default=5000, help="of mixed traffic")
    add("--connections", type=int, default=64, help="of mixed traffic")
    parser.set_defaults(tree_budget=7)


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from kdtree_jax.benchmarks.server import mixed, streams  # these import the web framework

    for case in args.cases:
        yield from (streams if case == "streams" else mixed).run(args)

"""The HTTP server on loopback: its speed, what traffic leaves behind, and what requests cost."""

import argparse
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_CASES = "streams", "observing", "mixed", "turn", "worst"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", nargs="+", choices=_CASES, default=["streams"])
    add("--max-tokens", type=int, help="default: 512 in a stream, and up to 16 in mixed traffic")
    add("--streams", type=int, default=32)
    add("--waves", type=int, default=2, help="requests that each stream makes, one after another")
    add("--repeats", type=int, default=5, help="of streams and turns; the median counts")
    add("--num-requests", type=int, default=5000, help="of mixed traffic")
    add("--connections", type=int, default=64, help="of mixed traffic")
    add("--kinds", nargs="+", help="of the worst requests (default: all)")
    parser.set_defaults(tree_budget=7)


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for case in args.cases:  # imported only now, since the web framework is slow to import
        yield from import_module(f"{__name__}.{case}").run(args)

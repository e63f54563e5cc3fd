"""What images cost. By default: Kimi K2.6 as rank 0 of 8, on dummy weights and mocked
collectives. A case that fails prints its error, and the others still run."""

import argparse
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.images.rig import Rig
from kdtree_jax.errors import one_line

# Each case's module and function. The warm-up is first, since it times what the others would load.
_CASES = {
    "warm-up": ("tower", "warm_up"),
    "tower": ("tower", "ours"),
    "memory": ("tower", "largest_image"),
    "transformers": ("tower", "transformers"),
    "chat": ("chat", "next_turn"),
    "text": ("text", "prefill_pass"),
}
_CONTEXT = 65_536


def add_flags(parser: argparse.ArgumentParser) -> None:
    kimi_share.add_flags(
        parser,
        tree_budget=0,
        max_num_seqs=1,
        max_model_len=_CONTEXT,
        max_cache_tokens=2 * _CONTEXT,  # for the chat with images, and the one without
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(_CASES), default=list(_CASES))
    add("--text-layers", type=int, help="fewer load sooner; the tower always has all its blocks")
    add("--tokenizer", metavar="FOLDER", help="with Kimi's files; by default a token is a byte")
    add("--screen", type=int, nargs=2, default=[1920, 1080], metavar=("WIDTH", "HEIGHT"))
    add("--screenshots", type=int, default=20, help="in the cached chat (default: %(default)s)")
    add("--turn-tokens", type=int, default=500, help="that a turn adds (default: %(default)s)")
    add("--repeats", type=int, default=7, help="the median counts (default: %(default)s)")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card
    with ExitStack() as stack:
        rig = Rig(args, stack)
        for case, (module, function) in _CASES.items():
            if case not in args.cases:
                continue
            # Imported only now, since the web framework is slow to import.
            measure = getattr(import_module(f"{__name__}.{module}"), function)
            try:
                for what, result in measure(rig):
                    yield {"case": case, "result": result, "of": what}
            except Exception as error:
                traceback.print_exc()
                yield {"case": case, "result": None, "of": one_line(f"failed: {error!r}", 200)}

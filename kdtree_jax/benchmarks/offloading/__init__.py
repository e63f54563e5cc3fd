"""What keeping evicted pages in host memory gains and costs. By default: Kimi K2.6 as rank 0 of 8,
on dummy weights and mocked collectives, so only that rank's share of a page is copied."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.offloading import cases
from kdtree_jax.benchmarks.serving.cases import Results
from kdtree_jax.benchmarks.serving.traffic import Traffic
from kdtree_jax.cli.command import note
from kdtree_jax.client.client import EngineClient
from kdtree_jax.errors import require_int, require_positive
from kdtree_jax.runner.buckets import Batch, Mode

_CASES: dict[str, Callable[[Traffic, argparse.Namespace], Results]] = {
    "return": lambda traffic, _: cases.one_return(traffic),
    "agents": lambda traffic, args: cases.agents(traffic, args.history),
    "fitting": lambda traffic, _: cases.fitting(traffic),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    sizes = {"max_model_len": 66_560, "max_cache_tokens": 67_584, "max_num_seqs": 8}
    kimi_share.add_flags(parser, tree_budget=7, kv_offloading_size=8, **sizes)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(_CASES), default=list(_CASES))
    add("--history", type=int, default=8448, help="the tokens that each agent starts with")
    add("--shrink", type=int, default=1, help="divides every length, for a smaller model")
    add("--repeats", type=int, default=3, help="of the short cases; the median counts")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    require_positive("--kv-offloading-size", args.kv_offloading_size)
    require_int("--history", args.history, 1)
    config, weights = kimi_share.load(args)
    client = EngineClient(config, weights=weights)
    traffic = Traffic(client, config, shrink=args.shrink, repeats=args.repeats)
    batches = [Batch(size, Mode.GREEDY) for size in config.buckets.batch_sizes]
    client.engine.run_when_idle("prepare", lambda loop: loop.runner.prepare(batches))
    note(f"compiled in {client.compile_seconds:.0f} s")
    for name in args.cases:
        for work, value, unit in _CASES[name](traffic, args):
            yield {"case": name, "result": value, "unit": unit, "work": work}
    client.close()

"""What agents' traffic meets in the engine. By default: Kimi K2.6 as rank 0 of 8, on dummy
weights and mocked collectives, so the times leave out communication."""

import argparse
from collections.abc import Iterator
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.serving import cases
from kdtree_jax.benchmarks.serving.traffic import Traffic
from kdtree_jax.cli.command import note
from kdtree_jax.client.client import EngineClient
from kdtree_jax.runner.buckets import Batch, Mode

_CASES = {
    "one-prompt": cases.one_prompt,
    "burst": cases.burst,
    "next-turn": cases.next_turn,
    "pause": cases.pause,
    "agents": cases.agents,
    "scoring": cases.scoring,
    "penalties": cases.penalties,
    "samples": cases.samples,
    "early-stop": cases.early_stop,
}
_REQUESTS_AT_ONCE = {
    **dict.fromkeys(["burst", "pause", "early-stop"], cases.CROWD),
    **dict.fromkeys(["agents", "samples"], cases.CONVERSATIONS),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    kimi_share.add_flags(parser, tree_budget=7, max_model_len=66_560, max_cache_tokens=300_000)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(_CASES), default=list(_CASES)[:-1])
    add("--shrink", type=int, default=1, help="divides every length, for a smaller model")
    add("--repeats", type=int, default=5, help="of the short cases; the median counts")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    config, weights = kimi_share.load(args)
    client = EngineClient(config, weights=weights)
    traffic = Traffic(client, config, shrink=args.shrink, repeats=args.repeats)
    rows = {1, *(_REQUESTS_AT_ONCE.get(name, 1) for name in args.cases)}
    batches = {Batch(config.buckets.batch_for(count), Mode.GREEDY) for count in rows}
    if "penalties" in args.cases:
        batches.add(Batch(1, Mode.FULL))
    scoring = "scoring" in args.cases
    client.engine.run_when_idle(
        "prepare", lambda loop: loop.runner.prepare(sorted(batches), scoring=scoring)
    )
    note(f"compiled in {client.compile_seconds:.0f} s")
    for name in args.cases:
        for work, value, unit in _CASES[name](traffic):
            yield {"case": name, "result": value, "unit": unit, "work": work}
    client.close()

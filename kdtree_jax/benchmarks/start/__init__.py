"""The server's warm-up. By default: Kimi K2.6 as rank 0 of 8, on dummy weights and mocked
collectives. Run it twice in a new JAX_COMPILATION_CACHE_DIR: a first start, and a later one."""

import argparse
import resource
import time
from typing import Any

import jax

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.cli import process
from kdtree_jax.client.client import EngineClient
from kdtree_jax.runner.step import Needs


def add_flags(parser: argparse.ArgumentParser) -> None:
    kimi_share.add_flags(
        parser, max_model_len=kimi_share.CONTEXT, max_cache_tokens=kimi_share.CONTEXT
    )
    parser.add_argument("--tokenizer", metavar="FOLDER", help="its vocabulary is indexed too")


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    config, weights = kimi_share.load(args, args.tokenizer)
    client = EngineClient(config, weights=jax.block_until_ready(weights))
    start = time.perf_counter()
    process.warm_up(client.engine)
    seconds = time.perf_counter() - start
    steps = list(client.engine.loop.runner.programs.compiled)
    client.close()
    return [
        {
            "warm-up s": seconds,
            "host's peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            "programs": len(steps),
            "with the layers": sum(step.needs == Needs.LAYERS for step in steps),
            "planned scratch GB": config.plan.scratch / 1e9,
        }
    ]

"""Compares the memory plan with what a GPU really holds through prefill and full rounds."""

import argparse
import time
from typing import Any

import jax
import numpy as np

from kdtree_jax.benchmarks.common.direct import prefilled
from kdtree_jax.benchmarks.common.rank_zero import act_as_rank_zero, add_mock_flag
from kdtree_jax.cli.command import note
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import DecodeState, Status
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError

_ROUNDS = 8


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_mock_flag(parser)


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    act_as_rank_zero(args.mock_devices)
    device = jax.local_devices()[0]
    if not device.memory_stats():
        raise UserError("this benchmark reads a GPU's allocator, and JAX found no GPU")
    config = make_config(args)
    plan, table = config.plan, []
    start = time.perf_counter()

    def record(stage: str, planned: int, statistic: str) -> None:
        measured = device.memory_stats()[statistic]
        sizes = {"planned GB": planned / 1e9, "measured GB": measured / 1e9}
        table.append({"stage": stage, **sizes, "difference %": 100 * (planned / measured - 1)})
        note(f"{stage}: {measured:,} bytes after {time.perf_counter() - start:.0f} s")

    weights = jax.block_until_ready(config.blueprint.load())
    weight_bytes = plan.footprint.target + plan.footprint.drafter
    record("weights", weight_bytes, "bytes_in_use")
    engine = config.make_engine(weights)
    jax.block_until_ready(engine.caches)
    record("weights and cache", weight_bytes + plan.cache_bytes, "bytes_in_use")
    _exercise(engine, config)
    record("peak", plan.total_bytes, "peak_bytes_in_use")
    note(f"compile {engine.programs.compile_seconds:.0f} s; {config.blueprint.kernel_backends()}")
    return table


def _exercise(engine: Engine, config: EngineConfig) -> None:
    """Fills every slot, and runs the largest passes with the sampler on. Mocked collectives return
    garbage, which may end a row as non-finite, so this ignores the tokens and keeps all running."""
    programs, rng, slots = engine.programs, np.random.default_rng(0), config.buckets.max_num_seqs
    chunk, shape = config.buckets.chunks[-1], config.buckets.shapes_for(slots)[-1]
    programs.prepare(slots, [chunk], [shape], sampled=True)
    params = SamplingParams(max_tokens=_ROUNDS * shape.longest_path, temperature=1, top_p=0.95)
    size = slots, min(chunk, config.plan.max_model_len // 2)
    prompts = rng.integers(0, config.blueprint.target.config.vocab_size, size).tolist()
    rows = prefilled(engine, [Request(prompt, params) for prompt in prompts], chunk, sampled=True)
    note(f"prefilled {np.asarray(rows.lengths).sum()} tokens in {slots} slots")
    running: Any = np.full(slots, Status.RUNNING, np.int32)
    for _ in range(_ROUNDS):
        state = DecodeState(engine.caches, rows._replace(status=running))
        engine.caches, rows = programs.run(state, shape, sampled=True)[0]
    note(f"{np.asarray(rows.lengths).sum()} tokens are cached after {_ROUNDS} rounds")

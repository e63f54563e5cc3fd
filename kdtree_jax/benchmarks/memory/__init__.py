"""Compares the memory plan with what a GPU really holds through prefill and full rounds."""

import argparse
import time
from functools import partial
from typing import Any

import jax
import numpy as np

from kdtree_jax.benchmarks.common import direct
from kdtree_jax.benchmarks.common.rank_zero import act_as_rank_zero, add_mock_flag
from kdtree_jax.cli.command import note
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import Status
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError
from kdtree_jax.runner.buckets import LONG_PASS, Batch, Mode
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.prompt_steps import StartStep

_ROUNDS = 8
_PROMPT_TOKENS = 2048


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_mock_flag(parser)


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    act_as_rank_zero(args)
    device = jax.local_devices()[0]
    if not device.memory_stats():
        raise UserError("this benchmark reads a GPU's allocator, and JAX found no GPU")
    config = make_config(args)
    plan = config.plan
    table = []
    start = time.perf_counter()

    def record(stage: str, planned: int, statistic: str) -> None:
        measured = device.memory_stats()[statistic]
        sizes = {"planned GB": planned / 1e9, "measured GB": measured / 1e9}
        table.append({"stage": stage, **sizes, "difference %": 100 * (planned / measured - 1)})
        note(f"{stage}: {measured:,} bytes after {time.perf_counter() - start:.0f} s")

    weights = jax.block_until_ready(config.blueprint.load())
    weight_bytes = plan.footprint.target + plan.footprint.drafter
    record("weights", weight_bytes, "bytes_in_use")
    runner = config.make_runner(weights)
    jax.block_until_ready(runner.state)
    record("weights and cache", weight_bytes + plan.cache_bytes, "bytes_in_use")
    _exercise(runner, config)
    record("peak", plan.total_bytes, "peak_bytes_in_use")
    note(f"compile {runner.compile_seconds:.0f} s; {config.blueprint.kernel_backends()}")
    return table


def _exercise(runner: ModelRunner, config: EngineConfig) -> None:
    """Fills every slot, and runs the largest passes in the fullest mode. Mocked collectives return
    garbage, which may end a row as non-finite, so this ignores the tokens and keeps all running."""
    buckets = config.buckets
    batch = Batch(buckets.max_num_seqs, max(Mode))
    largest = buckets.round_sizes_for(batch.size)[-1]
    prefills = map(runner.prefill_step, buckets.prefill_tiles)
    runner.compile([*prefills, StartStep(batch.mode), *runner.round_steps(largest, batch.mode)])
    max_tokens = _ROUNDS * largest.tree.longest_path
    params = SamplingParams(max_tokens=max_tokens, temperature=1, top_p=0.95)
    lengths = np.full(batch.size, _PROMPT_TOKENS)
    if config.plan.has_long_pass:
        lengths[0] = LONG_PASS
    draw = partial(np.random.default_rng(0).integers, 0, config.blueprint.target.config.vocab_size)
    prompts = map(draw, np.minimum(lengths, config.plan.max_model_len // 2))
    rows = direct.seated(runner, [Request(prompt.tolist(), params) for prompt in prompts])
    direct.prefill(runner, rows, batch.mode)
    note(f"prefilled {np.asarray(runner.state.slots.lengths).sum()} tokens in {batch.size} slots")
    running: Any = np.full(batch.size, Status.RUNNING, np.int32)
    for _ in range(_ROUNDS):
        runner.state = runner.state._replace(slots=runner.state.slots._replace(status=running))
        runner.close_round(runner.open_round(rows, largest), batch.mode)
    note(f"{np.asarray(runner.state.slots.lengths).sum()} tokens are cached after {_ROUNDS} rounds")

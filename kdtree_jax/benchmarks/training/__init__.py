"""One step of a drafter's training: its time, and its memory on a named card. By default: DSpark
for Kimi K2.6 as rank 0 of 8, on dummy weights and mocked collectives, without communication."""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.drafters import build_trained_drafter
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.layers.parameter import bytes_per_device, named_parameters
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.stored import NamedArrays
from kdtree_jax.training.batches import Chat
from kdtree_jax.training.distil import Distiller
from kdtree_jax.training.from_chats import FINE_TUNING_RATE
from kdtree_jax.training.optimize import Schedule
from kdtree_jax.training.teacher import whole_passes

_TIMED_STEPS = 2
_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding


def add_flags(parser: argparse.ArgumentParser) -> None:
    kimi_share.add_flags(parser)
    parser.set_defaults(draft_model="preset:kimi-k2.6-dspark", max_num_seqs=1)
    add = parser.add_argument
    add("--batch-tokens", type=int, default=16384, help="of a step, as one chat")
    add("--device-memory", default="h200", help="the card to plan for (default: %(default)s)")


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The plan is the measured peak, with the whole target in place of the one that was loaded."""
    tokens = require_int("--batch-tokens", args.batch_tokens, 3)
    card = DeviceMemory.named(args.device_memory)
    config, weights = kimi_share.load(argparse.Namespace(**vars(args) | {"max_model_len": tokens}))
    drafter = None if weights.drafter is None else weights.drafter.config
    if not isinstance(drafter, DFlashConfig):
        raise UserError("this benchmark needs a --draft-model that has weights")
    weights = jax.block_until_ready(weights.without_drafter())
    loaded = _memory("bytes_in_use")

    schedule = Schedule(2 + _TIMED_STEPS, whole_passes(tokens), FINE_TUNING_RATE, seed=0)
    distiller = Distiller(weights, drafter, _dummy_arrays(drafter), (), schedule)
    ids = min(_TOKEN_IDS, drafter.vocab_size)
    chat = Chat(np.random.default_rng(0).integers(0, ids, tokens, np.int32), answer_start=1)
    first = _time_steps(distiller, chat, 1)
    _time_steps(distiller, chat, 1)  # it builds the CUDA graphs
    seconds = _time_steps(distiller, chat, _TIMED_STEPS)
    row: dict[str, Any] = {"tokens": tokens, "first step s": first, "step s": seconds}
    if loaded:
        target = bytes_per_device(config.blueprint.target, weights.mesh.size)
        training = _memory("peak_bytes_in_use") - loaded
        sizes = {"target": target, "training": training, "planned": target + training}
        row |= {f"{name} GB": size / 1e9 for name, size in sizes.items()}
        row[f"{args.device_memory} GB"] = card.limit / 1e9
    return [row]


def _dummy_arrays(config: DFlashConfig) -> NamedArrays:
    """Made on the host, since a mocked rank cannot read back an array that is split."""
    noise = np.random.default_rng(0).normal(0, 0.01, 2**20).astype(np.float32)
    for name, weight in named_parameters(build_trained_drafter(config, Runtime())).items():
        yield name, np.resize(noise, weight.shape)


def _time_steps(distiller: Distiller, chat: Chat, steps: int) -> float:
    seconds = []
    for index in range(steps):
        start = time.perf_counter()
        distiller.step([chat], index).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return statistics.mean(seconds)


def _memory(statistic: str) -> int:
    """A CPU keeps no count, and gives 0."""
    return (jax.local_devices()[0].memory_stats() or {}).get(statistic, 0)

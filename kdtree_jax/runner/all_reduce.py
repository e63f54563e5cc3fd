"""Decides which rounds use XLA's own all-reduce kernel, and which use NCCL.

Over NVLink, that kernel saves a round of Kimi about 2 ms. But each all-reduce in each loaded
program then keeps scratch memory outside JAX's pool, over half a gigabyte for one size of round.
So the smallest rounds get it, where 2 ms matter most, for as long as their scratch fits.
"""

from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.runner.buckets import Buckets, Mode, RoundSize

MOST_SCRATCH = 4 * 10**9
_LEFT_TO_CUDA = 3 * 10**9  # outside the pool, for its context and graphs, NCCL and cuBLAS
_GRANULE = 2 * 2**20  # CUDA rounds such an allocation up to this
_LARGEST_MESSAGE = 4 * 2**20  # XLA leaves larger ones to NCCL
_FOR_THRESHOLDS = 8  # all-reduces of top-k's and top-p's histograms


def scratch_of_one(message_bytes: int) -> int:
    """An all-reduce keeps its signals in one allocation, and two messages in another."""
    return _GRANULE + -(-2 * message_bytes // _GRANULE) * _GRANULE


def plan_fast_all_reduce(
    blueprint: Blueprint, buckets: Buckets, memory: DeviceMemory
) -> dict[RoundSize, int]:
    """The rounds that get the kernel, each with the most scratch that its programs keep."""
    target = blueprint.target
    drafter = blueprint.drafter
    if memory.fraction is None or target.runtime.shards == 1:
        return {}
    room = min(memory.outside_the_pool - _LEFT_TO_CUDA, MOST_SCRATCH)
    token_bytes = target.config.hidden_size * (4 if target.runtime.dtype == "float32" else 2)
    draft_layers = 0 if drafter is None else drafter.cache_layout().layers
    sampling = _FOR_THRESHOLDS * sum(mode >= Mode.SAMPLED for mode in buckets.modes)
    planned = {}
    for size in sorted(buckets.round_sizes, key=lambda size: (size.nodes, size.rows)):
        # A model has two in each layer and one in its embedding; the drafter's context has one.
        count = 2 * target.config.num_layers + 1 + sampling + bool(draft_layers)
        scratch = count * scratch_of_one(size.nodes * token_bytes)
        if drafter is not None and draft_layers and size.tree.budget:
            block_bytes = size.rows * (drafter.depth + 1) * token_bytes
            scratch += (2 * draft_layers + 1) * scratch_of_one(block_bytes)
        room -= scratch
        if room < 0 or size.nodes * token_bytes > _LARGEST_MESSAGE:
            break
        planned[size] = scratch
    return planned

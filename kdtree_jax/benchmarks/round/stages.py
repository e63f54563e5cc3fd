"""Sorts a round's kernels into stages, and counts the bytes that the round cannot avoid."""

import re
from collections.abc import Iterable

from kdtree_jax.benchmarks.common.stand_ins import moe_blocks
from kdtree_jax.benchmarks.common.timing import Kernel
from kdtree_jax.decode.weights import Weights, cache_layouts
from kdtree_jax.layers.parameter import bytes_per_device, named_parameters

_VERIFY = {
    "collectives": re.compile("nccl|all.?reduce", re.IGNORECASE),
    "experts": re.compile("experts_"),
    "attention": re.compile("_attention"),
    "products": re.compile("gemm|gemv|nvjet|cutlass|dot|splitK|project|absorb", re.IGNORECASE),
    "small ops": re.compile(""),
}
STAGES = "draft", "build", *_VERIFY, "accept", "commit"


def microseconds_by_stage(kernels: Iterable[Kernel], is_a_round: bool) -> dict[str, float]:
    """Kernels in a CUDA graph lose their scopes, so the builder and the walk mark the borders."""
    totals = dict.fromkeys(STAGES, 0.0)
    phase = "draft" if is_a_round else None
    for name, _, duration in kernels:
        stage = phase or next(stage for stage, sign in _VERIFY.items() if sign.search(name))
        if "build_tree" in name:
            stage = "build"
            phase = None
        elif "accept_tree" in name:
            stage = "accept"
            phase = "commit"
        totals[stage] += duration
    return totals


def bytes_read(weights: Weights, *, context: int, experts: int, drafts: bool) -> float:
    """On one device, by a round over `context` cached tokens that touches `experts` a layer."""
    target = weights.target
    shards = weights.mesh.size
    named = named_parameters(target)
    vocabulary = bytes_per_device(named["embed_tokens.weight"], shards)
    total: float = bytes_per_device(target, shards)
    if "lm_head.weight" in named:
        total -= vocabulary  # a few rows of the embedding are read
    for block in moe_blocks(target):
        total -= bytes_per_device(block.experts, shards) * (1 - experts / block.gate.config.experts)
    layouts = cache_layouts(target, weights.drafter if drafts else None)
    total += context * sum(layout.bytes_per_token(shards) for layout in layouts)
    # The drafter borrows the target's head.
    return total + (bytes_per_device(weights.drafter, shards) + vocabulary if drafts else 0)

"""The launch before the kernels for many tokens. It cuts each expert's choices into batches.

An expert's block scans all the choices. The order in which it lists them affects no result.
The other blocks put the tokens' columns in the order of the unpacked weights.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels import lanes
from pallas_kernels.experts.kernel import CHUNK, QUAD, SLOTS, pair_columns
from pallas_kernels.experts.packing import GROUP, PER_WORD
from pallas_kernels.lanes import Word
from pallas_kernels.layouts import THREADS

_TOKENS_AT_ONCE = 4  # in each thread
_MEMBERS, _START, _END = range(3)


class Sorted(NamedTuple):
    x: Float[Array, "T hidden"]
    members: Int32[Array, "experts T"]  # each expert's choices, and then anything
    batches: Int32[Array, "batches 2"]  # a start in `members`, and a count: unused if below 1


def sort(
    x: Float[Array, "T hidden"], expert_ids: Int32[Array, "T k"], experts: int, slots: int
) -> Sorted:
    """A batch has at most `slots` choices."""
    out_type = [
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((experts, len(x)), jnp.int32),
        jax.ShapeDtypeStruct((expert_ids.size // slots + experts, 2), jnp.int32),
    ]
    results = lanes.kernel(
        partial(_sort_kernel, slots),
        out_type=out_type,
        scratch_types=[plgpu.SMEM((3,), jnp.int32)],
        grid=(experts + pl.cdiv(x.size, THREADS * GROUP),),
        grid_names=("block",),
        kernel_name="experts_sort",
    )(x, expert_ids)
    return Sorted(*results)


def _sort_kernel(slots: int, x: Any, expert_ids: Any, *refs: Any) -> None:
    arranged, members, batches, counters = refs
    block, experts = lax.axis_index("block"), members.shape[0]
    pl.when(block >= experts)(lambda: _arrange(x, arranged, block - experts))

    @pl.when(block < experts)
    def _list() -> None:
        _list_members(expert_ids, block, members, counters)
        _cut(slots, block, counters, members.shape, batches)


def _arrange(x: Any, arranged: Any, block: Array) -> None:
    """Column 32g + 8w + 4h + i of a chunk goes to 32w + 8i + 2g + h. A thread takes one w."""
    thread = lanes.thread_ids()
    target = (block * THREADS + thread) * GROUP
    size = math.prod(x.shape)
    source = jnp.minimum(target & -CHUNK, size - CHUNK) + (thread & 3) * PER_WORD
    pairs = [pair_columns(lanes.read(x, source, plus=g * GROUP, words=4)) for g in range(QUAD)]
    for i, words in enumerate(zip(*pairs, strict=True)):
        lanes.write(arranged, target + i * PER_WORD, words, target < size)


def _list_members(expert_ids: Any, expert: Array, members: Any, counters: Any) -> None:
    """Also counts where the expert's choices would start and end, if all were sorted."""
    tokens, per_token = expert_ids.shape
    thread, words = lanes.thread_ids(), math.gcd(per_token, 4)
    lanes.write_shared(counters, thread, lanes.each(0), thread < 3)
    lanes.synchronize()

    def scan(step: Array, bounds: tuple[Word, Word]) -> tuple[Word, Word]:
        start, end = bounds
        choices = []
        for index in range(_TOKENS_AT_ONCE):
            token = (step * _TOKENS_AT_ONCE + index) * THREADS + thread
            first = jnp.minimum(token, tokens - 1) * per_token
            own, following = (jnp.where(token < tokens, expert + i, -(2**31)) for i in (0, 1))
            choice = lanes.each(-1)
            for plus in range(0, per_token, words):
                names = lanes.read(expert_ids, first, plus=plus, words=words)
                for rank, name in enumerate(names, plus):
                    choice = jnp.where(name == own, first + rank, choice)
                    start = start + lanes.as_integer(name < own)
                    end = end + lanes.as_integer(name < following)
            choices.append(jnp.where(token < tokens, choice, -1))
        for choice in choices:
            place = lanes.take_ticket(counters, lanes.each(_MEMBERS), choice >= 0)
            lanes.write(members, expert * tokens + place, [choice], choice >= 0)
        return start, end

    steps = pl.cdiv(tokens, _TOKENS_AT_ONCE * THREADS)
    start, end = lax.fori_loop(0, steps, scan, (lanes.each(0), lanes.each(0)))
    lanes.add_to_counter(counters, lanes.each(_START), start)
    lanes.add_to_counter(counters, lanes.each(_END), end)
    lanes.synchronize()


def _cut(slots: int, expert: Array, counters: Any, shape: tuple[int, int], batches: Any) -> None:
    """Writes this expert's part of `batches`, which needs no other block's count.

    Each expert has one entry, and one more for each multiple of `slots` that its choices pass.
    """
    experts, tokens = shape
    count = counters[_MEMBERS]
    own = lax.div(counters[_START], slots) + expert
    start = jnp.where(expert == 0, 0, own)
    end = lax.div(counters[_END], slots) + expert + 1
    end = jnp.where(expert == experts - 1, batches.shape[0], end)
    # Batches of equal size, in whole tiles.
    needed = jnp.maximum(lax.div(count + (slots - 1), slots), 1)
    size = lax.div(count + needed * SLOTS - 1, needed * SLOTS) * SLOTS

    @pl.loop(0, lax.div(end - start + (THREADS - 1), THREADS))
    def _write(step: Array) -> None:
        batch = start + step * THREADS + lanes.thread_ids()
        first = (batch - own) * size
        live = jnp.where(batch >= own, jnp.minimum(count - first, size), 0)
        lanes.write(batches, 2 * batch, [expert * tokens + first, live], batch < end)

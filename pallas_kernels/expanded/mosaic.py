"""Expanded attention in two launches: one expands the live pages, and one attends to them.

In both, a block has two workers that multiply, and a third warpgroup that fetches their pages.
While one worker rounds or weighs its results, the tensor cores serve the other.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32, Num

from pallas_kernels.attention.geometry import NO_SCORE, PAGE_SIZE
from pallas_kernels.attention.products import MATRIX, ROWS, across, per_row, swizzled, zeros
from pallas_kernels.backends import Card
from pallas_kernels.fp8 import tiles as fp8_tiles
from pallas_kernels.fp8.rows import holds_fp8
from pallas_kernels.launch import gpu_kernel

WORKERS = 2
RANKS = 128, 256, 512
HEAD = _PLAIN, _ROTARY, _VALUE = 128, 64, 128
_EXPAND_STAGES, _ATTEND_STAGES = 3, 5
_FP8_EXPAND_STAGES = 2  # which also hold the rotary keys, for the scales in them
_WORKER_REGISTERS, _FETCHER_REGISTERS = 232, 40
# If tiles and heads are too few to fill the GPU, blocks also share out the context.
_SPLITS, _LEAST_PAGES_A_SPLIT = 8, 32


@partial(jax.jit, static_argnames=("scale", "card"))
def attend(
    q: Float[Array, "B 64 H plain+rotary"],
    cache: Num[Array, "pages 64 row"],
    pages: Int32[Array, "P"],
    length: Int32[Array, ""],
    starts: Int32[Array, "B"],
    key_up: Float[Array, "H rank plain"],
    value_up: Float[Array, "H value rank"],
    *,
    scale: float,
    card: Card,
) -> Float[Array, "B 64 H value"]:
    tiles, _, heads, _ = q.shape
    rank = key_up.shape[1]
    weight = jnp.concatenate([key_up.swapaxes(1, 2), value_up], 1).reshape(-1, rank)
    row_blocks = len(weight) // (WORKERS * ROWS)
    streams = min(max(card.multiprocessors // row_blocks, 1), len(pages))
    latents = swizzled(_EXPAND_STAGES, PAGE_SIZE, rank)
    rotary_keys = swizzled(_ATTEND_STAGES, PAGE_SIZE, _ROTARY)
    barriers = _barriers(_EXPAND_STAGES, copies=1)
    if holds_fp8(cache):
        rows = swizzled(_FP8_EXPAND_STAGES, PAGE_SIZE, rank + _ROTARY)
        latents = fp8_tiles.stages_type(rows)
        rotary_keys = fp8_tiles.stages_type(rotary_keys)
        barriers = [*_barriers(_FP8_EXPAND_STAGES, copies=1), fp8_tiles.landed_type(rows)]
    expanded = _kernel(
        partial(_expand, streams),
        out_type=jax.ShapeDtypeStruct((len(pages), len(weight), PAGE_SIZE), q.dtype),
        scratch_types=[latents, swizzled(WORKERS, ROWS, PAGE_SIZE), *barriers],
        grid=(streams, row_blocks),
        grid_names=("stream", "rows"),
        kernel_name="expand_attention",
    )(cache, pages, length[None], weight)
    pairs = tiles // WORKERS
    splits = _SPLITS if heads * pairs < card.multiprocessors else 1
    outputs, log2_sums = _kernel(
        partial(_attend, scale),
        out_type=(
            jax.ShapeDtypeStruct((splits, tiles, ROWS, heads * _VALUE), q.dtype),
            jax.ShapeDtypeStruct((splits, tiles, heads, ROWS), jnp.float32),
        ),
        scratch_types=[
            swizzled(_ATTEND_STAGES, _PLAIN + _VALUE, PAGE_SIZE),
            rotary_keys,
            *_barriers(_ATTEND_STAGES, copies=2),
        ],
        grid=(splits, heads, pairs),
        grid_names=("split", "head", "pair"),
        kernel_name="expanded_attention",
    )(lax.collapse(q, 2, 4), expanded, cache, pages, length[None], starts)
    outputs = outputs.reshape(splits, tiles, ROWS, heads, _VALUE)
    return outputs[0] if splits == 1 else _merge(outputs, log2_sums, starts)


def _pages_of_split(split: Array, splits: int, last_start: Array) -> tuple[Array, Array]:
    """The first and the end, for a pair of tiles whose later one starts there."""
    pages = lax.div(last_start + PAGE_SIZE, PAGE_SIZE)
    each = jnp.maximum(lax.div(pages + splits - 1, splits), _LEAST_PAGES_A_SPLIT)
    return jnp.minimum(split * each, pages), jnp.minimum((split + 1) * each, pages)


def _merge(
    outputs: Float[Array, "splits B 64 H value"],
    log2_sums: Float[Array, "splits B H 64"],
    starts: Int32[Array, "B"],
) -> Float[Array, "B 64 H value"]:
    """A split without pages has written nothing."""
    splits = jnp.arange(len(outputs))[:, None]
    last_starts = starts.reshape(-1, WORKERS).max(1).repeat(WORKERS)
    first, end = _pages_of_split(splits, len(outputs), last_starts)
    written = (first < end)[..., None, None, None]
    log2_sums = jnp.where(written, log2_sums.swapaxes(2, 3)[..., None], NO_SCORE)
    shares = jax.nn.softmax(log2_sums * math.log(2), 0)
    # As a sum of slices, this folds into the kernel that reads it.
    return reduce(jnp.add, shares * jnp.where(written, outputs, 0)).astype(outputs.dtype)


def _kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    parameters = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
    threads = {"num_threads": WORKERS + 1, "thread_name": "warpgroup"}
    return gpu_kernel(body, compiler_params=parameters, **threads, **options)


def _barriers(stages: int, copies: int) -> list[Any]:
    """For each stage: that it has been filled, and that both workers are done with it."""
    return [plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (copies, WORKERS)]


def _pipeline(
    steps: Array,
    stages: int,
    free: Any,
    fetch: Callable[[Array, Array], None],
    work: Callable[[Array], None],
) -> None:
    """Runs `fetch(step, slot)` for each step, beside `work(worker)` in each worker."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < WORKERS)
    def _work() -> None:
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        pl.when(steps > 0)(lambda: work(warpgroup))

    @pl.when(warpgroup == WORKERS)
    def _fetch() -> None:
        plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")

        @pl.loop(0, steps + stages)
        def _step(step: Array) -> None:
            slot = lax.rem(step, stages)
            pl.when(step >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
            pl.when(step < steps)(lambda: fetch(step, slot))


def _expand(streams: int, *refs: Any) -> None:
    """A worker keeps 64 rows of the weight in registers, so a page comes out as [rows, keys]."""
    cache, pages, lengths, weight, out, latents, results, filled, free, *landed = refs
    stream, length = lax.axis_index("stream"), lengths[0]
    steps = lax.div(lax.div(length + PAGE_SIZE - 1, PAGE_SIZE) - stream + streams - 1, streams)
    if holds_fp8(cache):
        views = fp8_tiles.Stages(*latents)
        latents = views.values
    stages, rank = latents.shape[0], weight.shape[1]

    def fetch(step: Array, slot: Array) -> None:
        source = cache.at[pages[stream + step * streams], :, pl.ds(0, rank)]
        plgpu.copy_gmem_to_smem(source, latents.at[slot], filled.at[slot])

    def fetch_and_widen(step: Array, slot: Array) -> None:
        fp8_tiles.start_rows(views, slot, cache.at[pages[stream + step * streams]], *landed)
        plgpu.barrier_wait(landed[0].at[slot])
        fp8_tiles.widen(views, slot, rank)
        plgpu.commit_smem()
        plgpu.barrier_arrive(filled.at[slot])

    def work(worker: Array) -> None:
        rows = pl.ds((lax.axis_index("rows") * WORKERS + worker) * ROWS, ROWS)
        left = plgpu.load(weight.at[rows], layout=MATRIX, optimized=False)

        @pl.loop(0, steps)
        def _page(step: Array) -> None:
            slot, index = lax.rem(step, stages), stream + step * streams
            plgpu.barrier_wait(filled.at[slot])
            product = _products((left, latents.at[slot, :, :rank].transpose((1, 0))))
            plgpu.barrier_arrive(free.at[slot])
            # A zero weight does not silence NaN, so the last page's unused keys become zeros.
            product = jnp.where(_iota(1) < length - index * PAGE_SIZE, product, 0)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            results[worker] = product.astype(out.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(results.at[worker], out.at[index, rows])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    _pipeline(steps, stages, free, fetch_and_widen if holds_fp8(cache) else fetch, work)


def _attend(scale: float, *refs: Any) -> None:
    """A worker takes one head of one tile, over one split of the context."""
    q, expanded, cache, pages, lengths, starts, out, log2_sums, *scratch = refs
    heads, rotary_keys, filled, free = scratch
    split, head = lax.axis_index("split"), lax.axis_index("head")
    # Later tiles see more, and the longest blocks should start first.
    first_tile = q.shape[0] - (lax.axis_index("pair") + 1) * WORKERS
    last_start = jnp.maximum(starts[first_tile], starts[first_tile + 1])
    first, end = _pages_of_split(split, out.shape[0], last_start)
    steps = end - first
    factor = scale * math.log2(math.e)
    if holds_fp8(cache):
        views = fp8_tiles.Stages(*rotary_keys)
        rotary_keys = views.values

    def fetch(step: Array, slot: Array) -> None:
        ours = expanded.at[first + step, pl.ds(head * heads.shape[1], heads.shape[1])]
        rotary = cache.at[pages[first + step], :, pl.ds(cache.shape[-1] - _ROTARY, _ROTARY)]
        plgpu.copy_gmem_to_smem(ours, heads.at[slot], filled.at[slot])
        if holds_fp8(cache):
            fp8_tiles.start_rotary_keys(views, slot, rotary, filled.at[slot])
        else:
            plgpu.copy_gmem_to_smem(rotary, rotary_keys.at[slot], filled.at[slot])

    def work(worker: Array) -> None:
        tile, column = first_tile + worker, head * (_PLAIN + _ROTARY)
        start, length = jnp.maximum(starts[tile], 0), lengths[0]
        load = partial(plgpu.load, layout=MATRIX, optimized=False)
        plain = load(q.at[tile, :, pl.ds(column, _PLAIN)])
        rotary = load(q.at[tile, :, pl.ds(column + _PLAIN, _ROTARY)])

        def include(masked: bool, step: Array, carry: Any) -> Any:
            sums, before, row_sum = carry
            slot = lax.rem(step, _ATTEND_STAGES)
            plgpu.barrier_wait(filled.at[slot])
            scores = factor * _products(
                (plain, heads.at[slot, pl.ds(0, _PLAIN)]),
                (rotary, rotary_keys.at[slot].transpose((1, 0))),
            )
            if masked:
                keys = (first + step) * PAGE_SIZE + _iota(1)
                scores = jnp.where((keys <= start + _iota(0)) & (keys < length), scores, -jnp.inf)
            row_max = jnp.maximum(before, scores.max(1))
            decay = jnp.exp2(before - row_max)
            weights = jnp.exp2(scores - across(row_max, PAGE_SIZE))
            values = heads.at[slot, pl.ds(_PLAIN, _VALUE)].transpose((1, 0))
            row_sum = row_sum * decay + weights.sum(1)
            add = pl.run_state(
                lambda totals: plgpu.wgmma(totals[0], weights.astype(q.dtype), values)
            )
            [sums] = add([plgpu.ACC.init(sums * across(decay, _VALUE))])
            plgpu.barrier_arrive(free.at[slot])
            return sums, row_max, row_sum

        carry = zeros(_VALUE), per_row(NO_SCORE), per_row(0.0)
        unmasked = jnp.clip(lax.div(start, PAGE_SIZE) - first, 0, steps)
        carry = lax.fori_loop(0, unmasked, partial(include, False), carry)
        sums, row_max, row_sum = lax.fori_loop(unmasked, steps, partial(include, True), carry)
        # The largest weight is 1, so this changes only the rows that saw nothing.
        row_sum = jnp.maximum(row_sum, 0.5)
        log2_sums[split, tile, head] = row_max + jnp.log2(row_sum)
        result = sums * across(1 / row_sum, _VALUE)
        out[split, tile, :, pl.ds(head * _VALUE, _VALUE)] = result.astype(out.dtype)

    _pipeline(steps, _ATTEND_STAGES, free, fetch, work)


def _products(*operands: tuple[Array, Any]) -> Float[Array, "64 64"]:
    """The sum of each left operand, in registers, times its right one, in shared memory."""

    def run(total: Any) -> Array:
        for left, right in operands:
            plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(run, plgpu.ACC((ROWS, PAGE_SIZE), jnp.float32))


def _iota(axis: int) -> Int32[Array, "64 64"]:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, PAGE_SIZE), axis, layout=MATRIX)

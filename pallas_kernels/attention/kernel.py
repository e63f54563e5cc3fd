"""The attention kernel body.

A block takes 64 query rows through its split of the key tiles: the request's pages, then the
new rows. It has two warpgroups. The scorer turns each tile into softmax weights. It keeps the
queries in registers, which leaves all of shared memory to the tiles. The mixer refills the
tiles and sums the weighted values, of which its registers hold 448 columns; the scorer sums
the rest.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.attention.geometry import NO_SCORE, PAGE_SIZE, Geometry
from pallas_kernels.attention.products import MATRIX, ROWS, Products, Sums, zeros

COLUMNS = 64  # of one swizzled tile in shared memory
MAX_SPAN, MAX_VALUE_DIM = 576, 512  # these fill both warpgroups' registers
_MIXER_COLUMNS, _PRODUCT_COLUMNS = 448, 256
_MAX_STAGES = 3
# Some columns of a stage are contiguous, as a copy needs, only within a band of eight rows.
BAND = 8
_BANDS = [slice(row, row + BAND) for row in range(0, ROWS, BAND)]

_PER_ROW = MATRIX.reduce(1)
PerRow = Float32[Array, "64"]


class _Refs(NamedTuple):
    q: Any  # [B, kv_heads, rows, key_dim]
    new_rows: Any  # [B, Q, W], in whole tiles or in whole bands of a single one
    cache: Any  # [pages, 64, W]
    page_table: Any  # [B, P]
    lengths: Any  # [B]
    visibility: Any  # [B, rows, Q]
    reach: Any  # [B, row tiles]: how many tiles of new rows each sees, if there are several
    depths: Any  # [B, rows], under a window
    out: Any  # [splits, B, kv_heads, rows, value_dim]
    log2_sums: Any  # [splits, B, kv_heads, rows]
    tiles: Any  # [stages, keys, span], in shared memory like the rest
    weights: Any  # [64, keys]
    factors: Any  # [64], to multiply the sums by
    tile_ready: Any  # the rest are barriers
    q_ready: Any
    scored: Any
    published: Any
    mixed: Any


class _Softmax(NamedTuple):
    row_max: PerRow
    row_sum: PerRow
    sums: Sums


def scratch_types(geometry: Geometry, products: Products) -> list[Any]:
    def swizzled(*shape: int) -> Any:
        columns = min(shape[-1], COLUMNS)
        transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)

    keys = products.keys
    room = products.shared_bytes - 2 * ROWS * keys - 1024
    stages = min(room // (2 * keys * geometry.span), _MAX_STAGES)
    return [
        swizzled(stages, keys, geometry.span),
        swizzled(ROWS, keys),
        plgpu.SMEM((ROWS,), jnp.float32),
        plgpu.Barrier(num_barriers=stages),
        plgpu.Barrier(num_arrivals=len(_BANDS)),
        *(plgpu.Barrier() for _ in range(3)),
    ]


def attention_kernel(geometry: Geometry, products: Products, *refs: Any) -> None:
    block = _Block(geometry, products, _Refs(*refs))
    lax.cond(lax.axis_index("warpgroup") == 0, block.score, block.mix)


class _Block:
    """One block's share of the work. Step i handles key tile `first_tile + i`."""

    def __init__(self, geometry: Geometry, products: Products, refs: _Refs) -> None:
        self.geometry, self.products, self.refs = geometry, products, refs
        self.stages, self.keys, _ = refs.tiles.shape
        # Then queries and results pass through it, which is faster than each thread's own access.
        self.stage_holds_rows = self.keys == ROWS
        self.request, self.kv_head = lax.axis_index("request"), lax.axis_index("kv_head")
        self.split = lax.axis_index("split")
        # Later rows tend to see more, and the longest blocks should start first.
        row_tile = refs.q.shape[2] // ROWS - 1 - lax.axis_index("row_tile")
        self.rows = pl.ds(row_tile * ROWS, ROWS)
        self.new_keys = min(refs.new_rows.shape[1], self.keys)  # in each tile of new rows

        capacity = refs.page_table.shape[1] * PAGE_SIZE
        self.length = jnp.clip(refs.lengths[self.request], 0, capacity)
        self.cached_tiles = lax.div(self.length + (self.keys - 1), self.keys)
        begin: Array | int = 0
        if geometry.window is not None:
            begin = lax.div(jnp.maximum(self.length - geometry.window + 1, 0), self.keys)
        several = refs.new_rows.shape[1] > self.keys
        end = self.cached_tiles + (refs.reach[self.request, row_tile] if several else 1)
        splits = refs.out.shape[0]
        tiles_a_split = lax.div(end - begin + (splits - 1), splits)
        self.first_tile = begin + self.split * tiles_a_split
        self.steps = jnp.clip(end - self.first_tile, 0, tiles_a_split)

        boundary = min(geometry.value_dim, _MIXER_COLUMNS)
        self.mixers_columns = _cut(0, boundary)
        self.scorers_columns = _cut(boundary, geometry.value_dim)

    def score(self) -> None:
        refs, columns, q = self.refs, self.scorers_columns, self._load_queries()

        def weigh(mask: Callable[[Array], Array], step: Array, carry: _Softmax) -> _Softmax:
            slot = lax.rem(step, self.stages)
            plgpu.barrier_wait(refs.tile_ready.at[slot])
            keys = refs.tiles.at[slot, :, pl.ds(0, self.geometry.key_dim)]
            scores = self.products.score(q, keys, lambda: plgpu.barrier_arrive(refs.scored))
            carry = self._publish_weights(scores, mask(self.first_tile + step), carry)
            if columns:
                sums = self._add(columns, step, self._scaled(carry.sums))
                carry = carry._replace(sums=sums)
            return carry

        cached_steps = jnp.clip(self.cached_tiles - self.first_tile, 0, self.steps)
        carry = _Softmax(_per_row(NO_SCORE), _per_row(0.0), [zeros(len(c)) for c in columns])
        carry = lax.fori_loop(0, cached_steps, partial(weigh, self._cached_mask), carry)
        carry = lax.fori_loop(cached_steps, self.steps, partial(weigh, self._new_rows_mask), carry)
        plgpu.barrier_arrive(refs.scored)

        # The largest weight is 1, so this changes only the rows that saw nothing.
        row_sum = jnp.maximum(carry.row_sum, 0.5)
        log2_sums = carry.row_max + jnp.log2(row_sum)
        refs.log2_sums[self.split, self.request, self.kv_head, self.rows] = log2_sums
        plgpu.barrier_wait(refs.mixed)
        refs.factors[...] = 1 / row_sum
        plgpu.barrier_arrive(refs.published)
        self._store(columns, carry.sums)

    def mix(self) -> None:
        refs, columns = self.refs, self.mixers_columns

        def refill_after(step: Array) -> None:
            plgpu.barrier_arrive(refs.mixed)
            self._fetch(step + self.stages)

        def mix(step: Array, sums: Sums) -> Sums:
            plgpu.barrier_wait(refs.published)
            plgpu.barrier_wait(refs.tile_ready.at[lax.rem(step, self.stages)])
            sums = self._scaled(sums)
            # Waiting for the next tile's scores keeps the tensor cores busy during its softmax.
            # By then the scorer has also finished with this tile.
            sums = self._add(columns, step, sums, lambda: plgpu.barrier_wait(refs.scored))
            refill_after(step)
            return sums

        for step in range(self.stages - 1):
            self._fetch(jnp.int32(step))
        plgpu.barrier_wait(refs.scored)  # the queries have left the last stage
        refill_after(jnp.int32(-1))
        sums = lax.fori_loop(0, self.steps, mix, [zeros(len(c)) for c in columns])
        plgpu.barrier_wait(refs.published)
        self._store(columns, sums)

    def _load_queries(self) -> Array:
        refs = self.refs
        q = refs.q.at[self.request, self.kv_head, self.rows]
        if not self.stage_holds_rows:
            return plgpu.load(q, layout=self.products.left, optimized=False)
        staged = refs.tiles.at[self.stages - 1, :, pl.ds(0, self.geometry.key_dim)]
        for band in _BANDS:
            plgpu.copy_gmem_to_smem(q.at[band], staged.at[band], refs.q_ready)
        plgpu.barrier_wait(refs.q_ready)
        return plgpu.load(staged, layout=self.products.left)

    def _publish_weights(
        self, scores: Float32[Array, "64 keys"], mask: Bool[Array, "64 keys"], before: _Softmax
    ) -> _Softmax:
        scores = jnp.where(mask, scores * (self.geometry.scale * math.log2(math.e)), -jnp.inf)
        row_max = jnp.maximum(before.row_max, scores.max(1))
        decay = jnp.exp2(before.row_max - row_max)
        weights = jnp.exp2(scores - _across(row_max, self.keys))
        row_sum = before.row_sum * decay + weights.sum(1)
        plgpu.barrier_wait(self.refs.mixed)
        self.refs.weights[...], self.refs.factors[...] = weights.astype(jnp.bfloat16), decay
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.refs.published)
        return _Softmax(row_max, row_sum, before.sums)

    def _add(
        self, columns: list[range], step: Array, sums: Sums, wait: Callable[[], None] = lambda: None
    ) -> Sums:
        refs, slot, start = self.refs, lax.rem(step, self.stages), self.geometry.value_start
        live = self.length - (self.first_tile + step) * self.keys
        live = jnp.where(live > 0, live, self.new_keys)
        first, stop = start + columns[0].start, start + columns[-1].stop
        pl.when(live < self.keys)(lambda: self._clear(slot, first, stop, live))
        values = [refs.tiles.at[slot, :, pl.ds(start + c.start, len(c))] for c in columns]
        wait()
        return self.products.add(sums, refs.weights, values)

    def _scaled(self, sums: Sums) -> Sums:
        factors = plgpu.load(self.refs.factors, layout=_PER_ROW)
        return [total * _across(factors, total.shape[1]) for total in sums]

    def _store(self, columns: list[range], sums: Sums) -> None:
        out = self.refs.out.at[self.split, self.request, self.kv_head, self.rows]
        first_stop = self.refs.tiles.at[0] if self.stage_holds_rows else out
        for part, total in zip(columns, self._scaled(sums), strict=True):
            first_stop[:, pl.ds(part.start, len(part))] = total.astype(jnp.bfloat16)
        if columns and self.stage_holds_rows:
            ours = pl.ds(columns[0].start, columns[-1].stop - columns[0].start)
            plgpu.commit_smem()
            for band in _BANDS:
                plgpu.copy_smem_to_gmem(first_stop.at[band, ours], out.at[band, ours])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _fetch(self, step: Array) -> None:
        refs, keys = self.refs, self.keys
        slot, tile = lax.rem(step, self.stages), self.first_tile + step
        span = pl.ds(self.kv_head * self.geometry.span, self.geometry.span)

        def copy(source: Any) -> None:
            stage = refs.tiles.at[slot, pl.ds(0, source.shape[0])]
            plgpu.copy_gmem_to_smem(source, stage, refs.tile_ready.at[slot])

        @pl.when((step < self.steps) & (tile < self.cached_tiles))
        def _cached() -> None:
            page = refs.page_table[self.request, lax.div(tile, PAGE_SIZE // keys)]
            copy(refs.cache.at[page, pl.ds(lax.rem(tile, PAGE_SIZE // keys) * keys, keys), span])

        @pl.when((step < self.steps) & (tile >= self.cached_tiles))
        def _new_rows() -> None:
            rows = pl.ds((tile - self.cached_tiles) * keys, self.new_keys)
            copy(refs.new_rows.at[self.request, rows, span])

    def _cached_mask(self, tile: Array) -> Bool[Array, "64 keys"]:
        live = self.length - tile * self.keys
        columns = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.keys), 1, layout=MATRIX)
        if self.geometry.window is None:
            return columns < live
        depths = self.refs.depths.at[self.request, self.rows]
        depths = _across(plgpu.load(depths, layout=_PER_ROW, optimized=False), self.keys)
        return (columns < live) & (depths + live - columns < self.geometry.window)

    def _new_rows_mask(self, tile: Array) -> Bool[Array, "64 keys"]:
        columns = pl.ds((tile - self.cached_tiles) * self.keys, self.keys)
        visibility = self.refs.visibility.at[self.request, self.rows, columns]
        return plgpu.load(visibility, layout=MATRIX, optimized=False) != 0

    def _clear(self, slot: Array, start: int, stop: int, live: Array) -> None:
        """A zero weight does not silence NaN, so the last tile's unused rows become zeros."""
        layout = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=self.keys // 16)
        rows = plgpu.broadcasted_iota(jnp.int32, (self.keys, COLUMNS), 0, layout=layout)

        @pl.loop(start // COLUMNS, stop // COLUMNS)
        def _columns(index: Array) -> None:
            values = self.refs.tiles.at[slot, :, pl.ds(index * COLUMNS, COLUMNS)]
            values[...] = jnp.where(rows < live, plgpu.load(values, layout=layout), 0)

        plgpu.commit_smem()


def _per_row(value: float) -> PerRow:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), _PER_ROW)


def _across(per_row: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])


def _cut(start: int, stop: int) -> list[range]:
    """Runs of value columns that one product can take."""
    starts = range(start, stop, _PRODUCT_COLUMNS)
    return [range(first, min(first + _PRODUCT_COLUMNS, stop)) for first in starts]

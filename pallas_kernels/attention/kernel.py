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

from pallas_kernels.attention.geometry import BAND, NO_SCORE, PAGE_SIZE, Geometry
from pallas_kernels.attention.plan import Task, read_task
from pallas_kernels.attention.products import (
    COLUMNS,
    MATRIX,
    PER_ROW,
    ROWS,
    PerRow,
    Products,
    Sums,
    across,
    per_row,
    swizzled,
    zeros,
)

MAX_SPAN, MAX_VALUE_DIM = 576, 512  # these fill both warpgroups' registers
_MIXER_COLUMNS, _PRODUCT_COLUMNS = 448, 256
_MAX_STAGES = 3


class Refs(NamedTuple):
    q: Any  # [B, kv_heads, rows, key_dim], in whole bands, or whole tiles on `mma`
    new_rows: Any  # [B, Q, W], in whole tiles or in whole bands of a single one
    cache: Any  # [pages, 64, W]
    page_table: Any  # [B, P]
    tasks: Any  # [blocks, 11]
    seated: Any  # [B, seats], or None if each block copies the queries of one request
    visibility: Any  # [B, rows, Q]
    depths: Any  # [B, rows], under a window
    out: Any  # [blocks, 64, value_dim]
    log2_sums: Any  # [blocks, 64]
    tiles: Any  # [stages, keys, span], in shared memory like the rest
    weights: Any  # [64, keys]
    decay: Any  # [64], to multiply the sums by before those weights are added
    normalizer: Any  # [64], to multiply the finished sums by
    tile_ready: Any  # the rest are barriers
    q_ready: Any
    scored: Any
    published: Any
    mixed: Any


class _Softmax(NamedTuple):
    row_max: PerRow
    row_sum: PerRow
    sums: Sums


def scratch_types(geometry: Geometry, products: Products, rows: int) -> list[Any]:
    keys = products.keys
    room = products.shared_bytes - 2 * ROWS * keys - 1024
    stages = min(room // (2 * keys * geometry.span), _MAX_STAGES)
    return [
        swizzled(stages, keys, geometry.span),
        swizzled(ROWS, keys),
        *(plgpu.SMEM((ROWS,), jnp.float32) for _ in range(2)),
        plgpu.Barrier(num_barriers=stages),
        plgpu.Barrier(num_arrivals=len(_bands(rows)), num_barriers=max(ROWS // rows, 1)),
        *(plgpu.Barrier() for _ in range(3)),
    ]


def attention_kernel(geometry: Geometry, products: Products, *arguments: Any) -> None:
    refs = Refs(*arguments)
    task = read_task(refs.tasks, lax.axis_index("block"))

    @pl.when(task.tiles > 0)
    def _work() -> None:
        block = Block(geometry, products, refs, task)
        lax.cond(lax.axis_index("warpgroup") == 0, block.score, block.mix)


class Block:
    """One block's share of the work. Step i handles key tile `first_tile + i`."""

    def __init__(self, geometry: Geometry, products: Products, refs: Refs, task: Task) -> None:
        self.geometry, self.products, self.refs = geometry, products, refs
        self.stages, self.keys, _ = refs.tiles.shape
        # If so, queries and results pass through a stage, which beats each thread's own access.
        self.stage_holds_rows = self.keys == ROWS
        self.bands = _bands(refs.q.shape[2])
        self.new_keys = min(refs.new_rows.shape[1], self.keys)  # in each tile of new rows

        row_tiles = pl.cdiv(refs.q.shape[2], ROWS)
        self.request = lax.div(task.unit, geometry.kv_heads * row_tiles)
        self.kv_head = lax.rem(lax.div(task.unit, row_tiles), geometry.kv_heads)
        self.first_row = lax.rem(task.unit, row_tiles) * ROWS
        self.rows = pl.ds(self.first_row, ROWS)
        self.seats = task.seats
        self.split = task.split
        self.first_tile = task.first_tile
        self.first_page = task.first_page
        self.steps = task.tiles
        self.length = task.length
        self.cached_tiles = lax.div(self.length + (self.keys - 1), self.keys)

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
                self._clear_unused_rows(columns, step)
                sums = self._add(columns, step, scaled(carry.sums, refs.decay))
                carry = carry._replace(sums=sums)
            return carry

        cached_steps = jnp.clip(self.cached_tiles - self.first_tile, 0, self.steps)
        carry = _Softmax(per_row(NO_SCORE), per_row(0.0), [zeros(len(c)) for c in columns])
        carry = lax.fori_loop(0, cached_steps, partial(weigh, self._cached_mask), carry)
        carry = lax.fori_loop(cached_steps, self.steps, partial(weigh, self._new_rows_mask), carry)

        # The largest weight is 1, so this changes only the rows that saw nothing.
        row_sum = jnp.maximum(carry.row_sum, 0.5)
        refs.normalizer[...] = 1 / row_sum
        plgpu.barrier_arrive(refs.scored)  # the mixer awaits this before its last product
        refs.log2_sums[self.split] = carry.row_max + jnp.log2(row_sum)
        self._store(columns, carry.sums)
        plgpu.barrier_wait(refs.mixed)  # no barrier may end with an arrival that nobody awaited

    def mix(self) -> None:
        refs, columns = self.refs, self.mixers_columns

        def refill_after(step: Array) -> None:
            plgpu.barrier_arrive(refs.mixed)
            self._fetch(step + self.stages)

        def mix(step: Array, sums: Sums) -> Sums:
            plgpu.barrier_wait(refs.tile_ready.at[lax.rem(step, self.stages)])
            self._clear_unused_rows(columns, step)
            plgpu.barrier_wait(refs.published)
            sums = scaled(sums, refs.decay)
            # Waiting for the next tile's scores keeps the tensor cores busy during its softmax.
            # By then the scorer has also finished with this tile.
            plgpu.barrier_wait(refs.scored)
            sums = self._add(columns, step, sums)
            refill_after(step)
            return sums

        self._fetch(jnp.int32(0), self.first_page)
        for step in range(1, self.stages - 1):
            self._fetch(jnp.int32(step))
        plgpu.barrier_wait(refs.scored)  # the queries have left the last stage
        refill_after(jnp.int32(-1))
        sums = lax.fori_loop(0, self.steps, mix, [zeros(len(c)) for c in columns])
        self._store(columns, sums)

    def _load_queries(self) -> Array:
        refs = self.refs
        q = refs.q.at[self.request, self.kv_head]
        if not self.stage_holds_rows:
            return plgpu.load(q.at[self.rows], layout=self.products.left, optimized=False)
        staged = refs.tiles.at[self.stages - 1, :, pl.ds(0, self.geometry.key_dim)]
        # Rows do not affect each other, so those past the last query may hold anything.
        for band in self.bands:
            start = jnp.minimum(self.first_row + band.start, q.shape[0] - BAND)
            plgpu.copy_gmem_to_smem(q.at[pl.ds(start, BAND)], staged.at[band], refs.q_ready.at[0])

        def fetch_rider(seat: Array) -> None:
            rider = refs.q.at[refs.seated[self.request, seat], self.kv_head]
            for band in self.bands:
                place = staged.at[self._in_seat(band, seat)]
                plgpu.copy_gmem_to_smem(rider.at[band], place, refs.q_ready.at[seat])

        self._for_riders(fetch_rider)
        self._for_riders(lambda seat: plgpu.barrier_wait(refs.q_ready.at[seat]))
        plgpu.barrier_wait(refs.q_ready.at[0])
        return plgpu.load(staged, layout=self.products.left)

    def _for_riders(self, work: Callable[[Array], None]) -> None:
        if self.refs.seated is not None:
            pl.loop(1, self.seats)(work)

    def _in_seat(self, band: slice, seat: Array | int) -> Any:
        return pl.ds((seat * len(self.bands) + band.start // BAND) * BAND, BAND)

    def _publish_weights(
        self, scores: Float32[Array, "64 keys"], mask: Bool[Array, "64 keys"], before: _Softmax
    ) -> _Softmax:
        scores = jnp.where(mask, scores * (self.geometry.scale * math.log2(math.e)), -jnp.inf)
        row_max = jnp.maximum(before.row_max, scores.max(1))
        decay = jnp.exp2(before.row_max - row_max)
        weights = jnp.exp2(scores - across(row_max, self.keys))
        row_sum = before.row_sum * decay + weights.sum(1)
        plgpu.barrier_wait(self.refs.mixed)
        self.refs.weights[...], self.refs.decay[...] = weights.astype(jnp.bfloat16), decay
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.refs.published)
        return _Softmax(row_max, row_sum, before.sums)

    def _add(self, columns: list[range], step: Array, sums: Sums) -> Sums:
        refs, slot, start = self.refs, lax.rem(step, self.stages), self.geometry.value_start
        values = [refs.tiles.at[slot, :, pl.ds(start + c.start, len(c))] for c in columns]
        return self.products.add(sums, refs.weights, values)

    def _store(self, columns: list[range], sums: Sums) -> None:
        out = self.refs.out.at[self.split]
        first_stop = self.refs.tiles.at[0] if self.stage_holds_rows else out
        for part, total in zip(columns, scaled(sums, self.refs.normalizer), strict=True):
            first_stop[:, pl.ds(part.start, len(part))] = total.astype(jnp.bfloat16)
        if columns and self.stage_holds_rows:
            ours = pl.ds(columns[0].start, columns[-1].stop - columns[0].start)

            def send(seat: Array | int) -> None:
                for band in self.bands:
                    rows = self._in_seat(band, seat)
                    plgpu.copy_smem_to_gmem(first_stop.at[rows, ours], out.at[rows, ours])

            plgpu.commit_smem()
            send(0)
            self._for_riders(send)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _fetch(self, step: Array, known_page: Array | None = None) -> None:
        slot, tile = lax.rem(step, self.stages), self.first_tile + step
        span = pl.ds(self.kv_head * self.geometry.span, self.geometry.span)

        @pl.when((step < self.steps) & (tile < self.cached_tiles))
        def _cached() -> None:
            self.copy_cached(self.cached_rows(tile, known_page), span, slot)

        @pl.when((step < self.steps) & (tile >= self.cached_tiles))
        def _new_rows() -> None:
            rows = pl.ds((tile - self.cached_tiles) * self.keys, self.new_keys)
            self._copy(self.refs.new_rows.at[self.request, rows, span], slot)

    def cached_rows(self, tile: Array, known_page: Array | None = None) -> tuple[Array, Any]:
        """A tile's page, and its rows there."""
        column = lax.div(tile, PAGE_SIZE // self.keys)
        page = self.refs.page_table[self.request, column] if known_page is None else known_page
        return page, pl.ds(lax.rem(tile, PAGE_SIZE // self.keys) * self.keys, self.keys)

    def copy_cached(self, rows: tuple[Array, Any], span: Any, slot: Array) -> None:
        self._copy(self.refs.cache.at[*rows, span], slot)

    def _copy(self, source: Any, slot: Array) -> None:
        stage = self.refs.tiles.at[slot, pl.ds(0, source.shape[0])]
        plgpu.copy_gmem_to_smem(source, stage, self.refs.tile_ready.at[slot])

    def _cached_mask(self, tile: Array) -> Bool[Array, "64 keys"]:
        live = self.length - tile * self.keys
        columns = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.keys), 1, layout=MATRIX)
        if self.geometry.window is None:
            return columns < live
        depths = self.refs.depths.at[self.request, self.rows]
        depths = across(plgpu.load(depths, layout=PER_ROW, optimized=False), self.keys)
        return (columns < live) & (depths + live - columns < self.geometry.window)

    def _new_rows_mask(self, tile: Array) -> Bool[Array, "64 keys"]:
        columns = pl.ds((tile - self.cached_tiles) * self.keys, self.keys)
        visibility = self.refs.visibility.at[self.request, self.rows, columns]
        return plgpu.load(visibility, layout=MATRIX, optimized=False) != 0

    def _clear_unused_rows(self, columns: list[range], step: Array) -> None:
        """A zero weight does not silence NaN, so the last tile's unused rows become zeros.

        The scorer may be reading them as keys meanwhile, but it masks those scores.
        """
        live = self.length - (self.first_tile + step) * self.keys
        live = jnp.where(live > 0, live, self.new_keys)
        start = self.geometry.value_start + columns[0].start
        stop = self.geometry.value_start + columns[-1].stop
        pl.when(live < self.keys)(
            lambda: self._clear(lax.rem(step, self.stages), start, stop, live)
        )

    def _clear(self, slot: Array, start: int, stop: int, live: Array) -> None:
        layout = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=self.keys // 16)
        rows = plgpu.broadcasted_iota(jnp.int32, (self.keys, COLUMNS), 0, layout=layout)

        @pl.loop(start // COLUMNS, stop // COLUMNS)
        def _columns(index: Array) -> None:
            values = self.refs.tiles.at[slot, :, pl.ds(index * COLUMNS, COLUMNS)]
            values[...] = jnp.where(rows < live, plgpu.load(values, layout=layout), 0)

        plgpu.commit_smem()


def scaled(sums: Sums, factors: Any) -> Sums:
    factors = plgpu.load(factors, layout=PER_ROW)
    return [total * across(factors, total.shape[1]) for total in sums]


def _bands(rows: int) -> list[slice]:
    return [slice(row, row + BAND) for row in range(0, min(rows, ROWS), BAND)]


def _cut(start: int, stop: int) -> list[range]:
    """Runs of value columns that one product can take."""
    starts = range(start, stop, _PRODUCT_COLUMNS)
    return [range(first, min(first + _PRODUCT_COLUMNS, stop)) for first in starts]

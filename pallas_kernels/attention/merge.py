"""Merges the attention kernel's splits of the context, however many each unit has.

Each split brings eight blocks, which share their unit's outputs out. So a unit with many splits
gets many blocks, and they all read about as much. A warp takes 32 columns of up to eight rows.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels import lanes
from pallas_kernels.attention.geometry import NO_SCORE
from pallas_kernels.attention.parts import TAIL, word_type
from pallas_kernels.attention.plan import Plan, read_task
from pallas_kernels.attention.products import ROWS
from pallas_kernels.lanes import Real, Word
from pallas_kernels.layouts import WARPS
from pallas_kernels.thin.product import Piece, add_up, read_piece
from pallas_kernels.thin.tiles import PIECE, SLOTS

AT_ONCE = 9  # splits that a thread reads before it waits
_FEW_SPLITS = 2
_BLOCKS_A_SPLIT = 8
_WARP_COLUMNS = 4 * PIECE

_Merged = tuple[list[Real], Real, Real]  # weighted columns, their weight, and its log2 scale
# Of one row's split with this index: the log2 of its sum of weights, and eight of its columns.
ReadSplit = Callable[[Word], tuple[Real, Piece]]


class Splits(NamedTuple):
    """A unit's rows hold each node's query heads. Rows past the last node may hold anything."""

    outputs: Float[Array, "blocks 64 value_dim"]  # each is normalised by its own sum of weights
    log2_sums: Float32[Array, "blocks 64"]

    def reader(self, start: Word, column: Word, own: Array, jump: Array) -> ReadSplit:
        """Inside a kernel, for the row whose first split is the row `start` of the outputs.

        After its `own` splits come those that it borrows, `jump` rows further on.
        """
        borrowed_start = start + jump

        def read(index: Word) -> tuple[Real, Piece]:
            place = jnp.where(index < own, start, borrowed_start) + index * ROWS
            [log2_sum] = lanes.read_reals(self.log2_sums, place)
            return log2_sum, read_piece(self.outputs, place * self.outputs.shape[-1] + column)

        return read


def merge_splits(
    splits: Splits, plan: Plan, *, batch: int, nodes: int, kv_heads: int, group: int
) -> Float[Array, "B Q H value_dim"]:
    blocks, _, value_dim = splits.outputs.shape
    if blocks > len(plan.spans):
        return merge(splits, plan.tasks, shape=(batch, nodes, kv_heads * group), group=group)
    out = splits.outputs.reshape(batch, kv_heads, -1, value_dim)[:, :, : nodes * group]
    out = out.reshape(batch, kv_heads, nodes, group, value_dim)
    return out.swapaxes(1, 2).reshape(batch, nodes, -1, value_dim)


@partial(jax.jit, static_argnames=("shape", "group", "as_part"))
def merge(
    splits: Splits, tasks: Array, *, shape: tuple[int, int, int], group: int, as_part: bool = False
) -> Array:
    """Returns the outputs, or a packed `Part`."""
    width = splits.outputs.shape[-1]
    dtype = splits.outputs.dtype
    if as_part:
        width += TAIL
        dtype = word_type(dtype)
    return lanes.kernel(
        partial(_merge_kernel, group),
        out_type=jax.ShapeDtypeStruct((*shape, width), dtype),
        scratch_types=[],
        grid=(len(tasks), _BLOCKS_A_SPLIT),
        grid_names=("task", "block"),
        kernel_name="merge_attention",
    )(splits, tasks)


def _merge_kernel(group: int, splits: Splits, tasks: Any, out: Any) -> None:
    _, nodes, heads, width = out.shape
    value_dim = splits.outputs.shape[-1]
    task = read_task(tasks, lax.axis_index("task"))
    unit = task.unit
    count = jnp.where(task.tiles > 0, task.splits + task.borrowed, 0)
    row_tiles = pl.cdiv(nodes * group, ROWS)
    request = lax.div(unit, heads // group * row_tiles)
    kv_head = lax.rem(lax.div(unit, row_tiles), heads // group)
    first_row = lax.rem(unit, row_tiles) * ROWS
    rows = jnp.minimum(nodes * group - first_row, ROWS)
    thread = lanes.thread_ids()
    slot = (thread >> 2) & (SLOTS - 1)

    def run(at_once: int, log2_rows: Array | int) -> None:
        """A warp has `1 << log2_rows` rows. Its other slots share each row's splits."""
        warps_a_row = value_dim // _WARP_COLUMNS
        items = lax.div((((rows - 1) >> log2_rows) + 1) * warps_a_row + (WARPS - 1), WARPS)
        first_item = (task.split - task.first_split) * _BLOCKS_A_SPLIT + lax.axis_index("block")
        stride = task.splits * _BLOCKS_A_SPLIT

        @pl.loop(0, lax.div(items - first_item + stride - 1, stride))
        def _item(index: Array) -> None:
            warp = (first_item + index * stride) * WARPS + (thread >> 5)
            row = (lax.div(warp, warps_a_row) << log2_rows) + (slot & ((1 << log2_rows) - 1))
            column = lax.rem(warp, warps_a_row) * _WARP_COLUMNS + (thread & 3) * PIECE
            start = task.first_split * ROWS + jnp.minimum(row, rows - 1)
            read = splits.reader(start, column, task.splits, task.jump)
            log2_sum, piece = merge_piece(read, count, count, log2_rows, at_once)
            node, member = lax.div(first_row + row, group), lax.rem(first_row + row, group)
            vector = (request * nodes + node) * heads + kv_head * group + member
            live = (row < rows) & (slot >> log2_rows == 0)
            lanes.write(out, vector * width + column, piece, live)
            if width > value_dim:
                tail = [log2_sum, *[lanes.each(0, jnp.float32)] * (len(piece) - 1)]
                lanes.write(out, vector * width + value_dim, tail, live & (column == 0))

    pl.when((count > 0) & (count <= _FEW_SPLITS))(lambda: run(_FEW_SPLITS, 3))
    log2_rows = sum(lanes.as_integer(count <= AT_ONCE << bit) for bit in range(3))
    pl.when(count > _FEW_SPLITS)(lambda: run(AT_ONCE, log2_rows))


def merge_piece(
    read: ReadSplit,
    count: Word | Array | int,
    most: Array | int,
    log2_rows: Array | int,
    at_once: int = AT_ONCE,
) -> tuple[Real, Piece]:
    """Merges what `read` gives for a row's `count` splits.

    Slots of a warp that are a multiple of `1 << log2_rows` apart have the same row, and take its
    splits in turn. `most` is the largest count in the block.
    """
    shares = SLOTS >> log2_rows
    share = ((lanes.thread_ids() >> 2) & (SLOTS - 1)) >> log2_rows

    def include(step: Array, merged: _Merged) -> _Merged:
        indices = [share + (step * at_once + i) * shares for i in range(at_once)]
        logs, pieces = zip(*(read(jnp.minimum(index, count - 1)) for index in indices), strict=True)
        columns, weight, largest = _rescaled(merged, reduce(jnp.maximum, logs, merged[2]))
        factors = [
            jnp.where(index < count, jnp.exp2(log - largest), 0)
            for index, log in zip(indices, logs, strict=True)
        ]
        for factor, piece in zip(factors, pieces, strict=True):
            values = [value for word in piece for value in lanes.unpack(word)]
            columns = [total + factor * value for total, value in zip(columns, values, strict=True)]
        return columns, weight + add_up(factors), largest

    def across_shares(combine: Any, value: Real) -> Real:
        for bit in range(log2_rows if isinstance(log2_rows, int) else 0, 3):
            combined = combine(value, lanes.exchange(value, 4 << bit))
            value = jnp.where(lanes.each(log2_rows) <= bit, combined, value)
        return value

    zero = lanes.each(0, jnp.float32)
    empty = [zero] * PIECE, zero, lanes.each(NO_SCORE, jnp.float32)
    steps = (lax.div(most - 1, at_once) >> (3 - log2_rows)) + 1
    merged = lax.fori_loop(0, steps, include, empty)
    columns, weight, largest = _rescaled(merged, across_shares(jnp.maximum, merged[2]))
    weight = across_shares(jnp.add, weight)
    factor = lanes.reciprocal(weight)
    columns = [across_shares(jnp.add, total) * factor for total in columns]
    return largest + jnp.log2(weight), list(map(lanes.pack, columns[::2], columns[1::2]))


def _rescaled(merged: _Merged, largest: Real) -> _Merged:
    columns, weight, before = merged
    decay = jnp.exp2(before - largest)
    return [total * decay for total in columns], weight * decay, largest

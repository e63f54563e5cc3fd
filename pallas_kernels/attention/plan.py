"""Shares the live context out among the attention kernel's blocks.

A unit is 64 query rows of one request and key-value head. Each block takes one split: a run of
one unit's key tiles. Long units get many splits and short ones a single one, so the plan depends
on the lengths. Every layer of a pass asks for the same plan, and XLA computes it once.

A rider (see `sharing.py`) borrows those of its leader's splits that lie within their common pages.
Its own splits start where the borrowed ones end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.attention.products import ROWS
from pallas_kernels.attention.sharing import Sharing

_LEAST_TILES_TO_SPLIT = 5  # fewer do not pay for the merge
_TILES_TO_START_A_BLOCK = 3  # reading the queries and writing the result take about this long
_TILES_TO_MERGE_A_SPLIT = 2


class Task(NamedTuple):
    """One row of `Plan.tasks`."""

    unit: Array
    split: Array  # where the result goes
    first_tile: Array
    tiles: Array  # 0 for a block that has no work
    length: Array  # of the request's cached context
    first_split: Array  # of the unit
    splits: Array
    first_page: Array  # copied from the page table, which saves the block one wait for memory
    seats: Array  # the block's rows hold the queries of so many requests
    borrowed: Array  # splits that the unit merges after its own
    jump: Array  # in rows, from the end of the unit's own splits to its seat in the first borrowed


class Plan(NamedTuple):
    tasks: Int32[Array, "blocks 11"]
    spans: Int32[Array, "units 4"]  # each unit's `first_split`, `splits`, `borrowed` and `jump`


def read_task(tasks: Any, block: Array) -> Task:
    return Task(*(tasks[block, field] for field in range(len(Task._fields))))


def count_blocks(units: int, max_tiles: int, multiprocessors: int) -> int:
    """One wave of blocks if that leaves room to split, and else enough for several even waves."""
    if max_tiles < _LEAST_TILES_TO_SPLIT:
        return units
    blocks = multiprocessors if 2 * units <= multiprocessors else 2 * multiprocessors + units
    return min(blocks, units * max_tiles)


def make_plan(
    first_tiles: Int32[Array, "units"],
    tiles: Int32[Array, "units"],
    lengths: Int32[Array, "units"],
    page_of: Callable[[Array, Array], Array],
    *,
    blocks: int,
    multiprocessors: int,
    sharing: Sharing | None = None,
    seat_rows: int = ROWS,
) -> Plan:
    """Each unit has at least one tile. `page_of` takes units and tiles.

    With `sharing`, a unit is a request, and starts at tile 0.
    """
    limit = _choose_limit(tiles, sharing, blocks, multiprocessors)
    borrowed, borrowed_tiles = _borrow(tiles, sharing, limit)
    first_tiles += borrowed_tiles
    tiles -= borrowed_tiles
    counts = jnp.ones_like(tiles) if blocks == len(tiles) else _divide_up(tiles, limit)
    units = jnp.arange(len(tiles))
    starts = jnp.where(units < units[:, None], counts, 0).sum(1)
    # Later rows of a prompt see more, and the longest blocks should start first.
    splits = counts.sum() - 1 - jnp.arange(blocks)
    unit = (starts[1:] <= splits[:, None]).sum(1)
    place = splits - starts[unit]
    begin = place * tiles[unit] // counts[unit]
    end = (place + 1) * tiles[unit] // counts[unit]
    seats = jnp.ones_like(unit)
    jumps = jnp.zeros_like(tiles)
    if sharing is not None:
        rides = (sharing.leader == unit[:, None]) & (place[:, None] < borrowed)
        seats += jnp.where(rides, sharing.seat, 0).max(1)
        jumps = (starts[sharing.leader] - starts - counts) * ROWS + sharing.seat * seat_rows
    task = Task(
        unit=unit,
        split=splits,
        first_tile=first_tiles[unit] + begin,
        tiles=jnp.where(splits >= 0, end - begin, 0),
        length=lengths[unit],
        first_page=page_of(unit, first_tiles[unit] + begin),
        seats=seats,
        first_split=starts[unit],
        splits=counts[unit],
        borrowed=borrowed[unit],
        jump=jumps[unit],
    )
    return Plan(jnp.stack(task, 1), jnp.stack([starts, counts, borrowed, jumps], 1))


def _borrow(
    tiles: Int32[Array, "units"], sharing: Sharing | None, limit: Array
) -> tuple[Int32[Array, "*limits units"], Int32[Array, "*limits units"]]:
    """How many splits each unit borrows if none is longer than `limit`, and their tiles."""
    if sharing is None:
        return jnp.zeros_like(tiles), jnp.zeros_like(tiles)
    leaders_tiles = tiles[sharing.leader]
    leaders_splits = _divide_up(leaders_tiles, limit)
    splits = ((sharing.common_tiles + 1) * leaders_splits - 1) // leaders_tiles
    return splits, splits * leaders_tiles // leaders_splits


def _choose_limit(
    tiles: Int32[Array, "units"], sharing: Sharing | None, blocks: int, multiprocessors: int
) -> Int32[Array, ""]:
    """Tries every even cut of the longest unit as the limit of a split, and keeps the fastest."""
    if blocks == len(tiles):
        return tiles.max()
    limits = _divide_up(tiles.max(), jnp.arange(1, min(blocks, multiprocessors) + 1))
    own_tiles = tiles - _borrow(tiles, sharing, limits[:, None])[1]
    used = _divide_up(own_tiles, limits[:, None]).sum(1)
    longest = limits + _TILES_TO_START_A_BLOCK
    # Two estimates of the time, in tiles: for equal units, and for units of all lengths.
    in_waves = _divide_up(used, multiprocessors) * longest
    work = own_tiles.sum(-1) + used * _TILES_TO_START_A_BLOCK
    work += (used - len(tiles)) * _TILES_TO_MERGE_A_SPLIT
    spread_out = jnp.maximum(work // multiprocessors + longest // 4, longest)
    times = jnp.where(used <= blocks, jnp.minimum(in_waves, spread_out), jnp.iinfo(jnp.int32).max)
    return limits[times.argmin()]


def _divide_up(dividend: Array, divisor: Array | int) -> Array:
    return (dividend + divisor - 1) // divisor

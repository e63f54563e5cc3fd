"""The search frontier as four vectors, in operations that both back ends can lower.

A node has at most one child waiting at a time, because a child enters only when its elder
sibling leaves. So slot p holds the waiting child of node p, and a pop is a few reductions
and selects, with no heap. Every reduction is a maximum of 32-bit integers, which a warp finds
in one instruction. None is negative, because Mosaic compares selected integers as unsigned.
Everything here needs x64.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float64, Int32, UInt32

MAX_BUDGET = 512
MAX_ROWS = 2**20 - 1
i32, u32, u64 = np.int32, np.uint32, np.uint64

# Equal keys must pop in the order of their pushes. So the high bits of an entry's integers are a
# stamp that is larger for an earlier push: MAX_BUDGET minus the node that pushed it, and then a
# bit that is set for the sibling, which a node pushes before its child. The low 20 bits hold the
# entry's own values, so one maximum both breaks the tie and reads the winner.
_FIELD_BITS = i32(10)
_FIELD_MASK = i32((1 << 10) - 1)
_SIBLING, _SOURCE_SHIFT = i32(1 << 20), i32(21)
_SIGN = u32(1 << 31)

Index = Int32[Array, ""]
Word = UInt32[Array, ""]


class Candidates(NamedTuple):
    """One request's [D, K] table of log-probabilities, read a scalar at a time.

    A position is a row of the table. A node's children are in the next row, unless the tree is
    conditioned: then `child_row` reads which row holds them, and gives D if none does.
    """

    read: Callable[[Index, Index], Array]
    positions: int
    topk: int
    child_row: Callable[[Index, Index], Index] | None = None

    @property
    def position_mask(self) -> np.int32:
        return i32((1 << max(int(_FIELD_BITS), self.positions.bit_length())) - 1)

    def children_at(self, position: Index, rank: Index) -> Index:
        if self.child_row is None:
            return position + i32(1)
        return self.child_row(*self.clamp(position, rank))

    def log_prob(self, position: Index, rank: Index) -> Float64[Array, ""]:
        """The table's value, or -inf past its edges."""
        value = self.read(*self.clamp(position, rank)).astype(jnp.float64)
        return jnp.where((position < self.positions) & (rank < self.topk), value, -np.inf)

    def clamp(self, position: Index, rank: Index) -> tuple[Index, Index]:
        return jnp.minimum(position, i32(self.positions - 1)), jnp.minimum(rank, i32(self.topk - 1))


class Frontier(NamedTuple):
    """A float64 key is two words that compare as it does. It is -inf where no child waits."""

    high: UInt32[Array, "slots"]
    low: UInt32[Array, "slots"]
    parents_and_ranks: Int32[Array, "slots"]  # stamped
    positions: Int32[Array, "slots"]  # stamped; the waiting child's row of the table


class Popped(NamedTuple):
    found: Bool[Array, ""]  # if false, the other fields are in range but mean nothing
    logw: Float64[Array, ""]
    parent: Index
    position: Index
    rank: Index
    source: Index  # the node that pushed it: its parent at rank 0, else its elder sibling


def start(slots: Int32[Array, "slots"], candidates: Candidates) -> Frontier:
    """The frontier that holds only the root's first child. `slots` is 0, 1, 2, ..."""
    first = candidates.log_prob(jnp.int32(0), jnp.int32(0))
    # This is 0.0 + first, which turns -0.0 into 0.0 and which compilers would fold away.
    first = jnp.where(first == 0, 0.0, first)
    zero = jnp.int32(0)
    empty = *_words(first - np.inf), zero, zero
    nothing = Frontier(*((slots * zero).astype(word.dtype) + word for word in empty))
    return _push(nothing, slots == 0, first, _stamp(zero), zero, zero, zero)


def pop(
    frontier: Frontier, node: Index, slots: Int32[Array, "slots"], candidates: Candidates
) -> tuple[Frontier, Popped]:
    """Makes the best candidate into `node`, and pushes its next sibling and its first child."""
    high = jnp.max(frontier.high)
    low = jnp.max(jnp.where(frontier.high == high, frontier.low, u32(0)))
    tied = (frontier.high == high) & (frontier.low == low)
    entry = jnp.max(jnp.where(tied, frontier.parents_and_ranks, i32(0)))
    position = jnp.max(jnp.where(tied, frontier.positions, i32(0))) & candidates.position_mask
    logw, parent, rank = _key(high, low), (entry >> _FIELD_BITS) & _FIELD_MASK, entry & _FIELD_MASK

    log_prob, first, stamp = candidates.log_prob, jnp.int32(0), _stamp(node)
    next_rank, next_position = rank + i32(1), candidates.children_at(position, rank)
    sibling = (logw - log_prob(position, rank)) + log_prob(position, next_rank)
    child = logw + log_prob(next_position, first)
    at_parent, at_node = slots == parent, slots == node
    frontier = _push(frontier, at_parent, sibling, stamp | _SIBLING, parent, next_rank, position)
    frontier = _push(frontier, at_node, child, stamp, node, first, next_position)

    source = i32(MAX_BUDGET) - (entry >> _SOURCE_SHIFT)
    return frontier, Popped(logw > -np.inf, logw, parent, *candidates.clamp(position, rank), source)


def _stamp(source: Index) -> Index:
    return (i32(MAX_BUDGET) - source) << _SOURCE_SHIFT


def _push(
    frontier: Frontier,
    slot: Bool[Array, "slots"],
    logw: Float64[Array, ""],
    stamp: Index,
    parent: Index,
    rank: Index,
    position: Index,
) -> Frontier:
    new = *_words(logw), stamp | (parent << _FIELD_BITS) | rank, stamp | position
    return Frontier(*(jnp.where(slot, one, old) for one, old in zip(new, frontier, strict=True)))


def _words(logw: Float64[Array, ""]) -> tuple[Word, Word]:
    """No key is -0.0, since the first is not, so equal keys have equal words."""
    # NaN and +inf both fail the comparison.
    key = jnp.where(logw < np.inf, logw, -np.inf)
    bits = lax.bitcast_convert_type(key, u64)
    return _flip((bits >> u64(32)).astype(u32), bits.astype(u32), negative=key < 0)


def _key(high: Word, low: Word) -> Float64[Array, ""]:
    high, low = _flip(high, low, negative=high < _SIGN)
    return lax.bitcast_convert_type((high.astype(u64) << u64(32)) | low.astype(u64), jnp.float64)


def _flip(high: Word, low: Word, negative: Bool[Array, ""]) -> tuple[Word, Word]:
    """Between a float's bits and integers in the floats' order."""
    return jnp.where(negative, ~high, high ^ _SIGN), jnp.where(negative, ~low, low)

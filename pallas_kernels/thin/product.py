"""One block's part in the product of a bfloat16 matrix and up to 40 tokens.

Weights go from global memory straight to registers, as the left operand of `mma`. A cluster of
blocks computes a few rows of the matrix. Each of its warps takes a share of the columns, and sends
its partial sums to the block that owns each output. That block adds them in a fixed order, so
results repeat bit for bit.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.lanes import Mask, Real, Word
from pallas_kernels.layouts import LANES, THREADS, WARPS, overlapping
from pallas_kernels.thin.tiles import PIECE, SLOTS, STEP, WORDS, Scratch, Tiles

Piece = list[Word]
Sums = list[list[list[Real]]]  # [row tile][slot tile][4 registers]


class Total(NamedTuple):
    """Two finished sums of one token, in each thread that is `live`."""

    token: Word
    pair: Word  # within the cluster's rows
    live: Mask
    first: Real
    second: Real


class Product:
    """One block's part. Thread 4g + t of a warp reads rows for pair g, and columns from 8t."""

    def __init__(self, tiles: Tiles, tokens: int, scratch: Scratch) -> None:
        self.tiles = tiles
        self.tokens = tokens
        self.inbox, self.token_pieces = scratch
        self.thread = lanes.thread_ids()
        self.quad = (self.thread >> 2) & 7
        self.in_quad = self.thread & 3
        self.member = lax.axis_index("member") if tiles.cluster > 1 else 0
        self.warp = self.member * WARPS + (self.thread >> 5)
        # Which rows this warp takes, and which of a step's columns.
        self.row_group = (self.thread >> 5) & (tiles.sharing - 1)
        self.column_group = lax.div(self.thread >> 5, tiles.sharing)
        self.pair = self.row_group * (8 * tiles.rows) + self.quad
        # The token that this thread reads for each tile. Empty slots repeat the last one.
        self.sources = [jnp.minimum(self.quad + i, tokens - 1) for i in range(0, tokens, SLOTS)]

    def first_column(self, columns: int) -> Word:
        share = self.member * (columns // self.tiles.cluster)
        return share + self.column_group * (STEP // WARPS) + self.in_quad * PIECE

    def read_weights(
        self, weight: Any, first_pair: Any, column: Word, *, plus: int = 0, gated: bool = False
    ) -> list[tuple[Piece, Piece]]:
        """Pair p is rows 2p and 2p + 1, or if `gated`, row p of each half of the matrix."""
        rows, columns = weight.shape
        stride = columns if gated else 2 * columns
        apart = rows // 2 * columns if gated else columns
        start = (first_pair + self.pair) * stride + column
        offsets = [plus + 8 * tile * stride for tile in range(self.tiles.rows)]
        return [
            (read_piece(weight, start, at), read_piece(weight, start, at + apart)) for at in offsets
        ]

    def zeros(self) -> list[list[Real]]:
        """The sums of one tile of rows."""
        return [[lanes.each(0, jnp.float32)] * 4] * len(self.sources)

    def multiply[Extra](
        self,
        weight: Any,
        first_pair: Any,
        read_tokens: Callable[[Word, int, Extra], tuple[list[Piece], Extra]],
        extra: Extra,
        *,
        gated: bool = False,
    ) -> tuple[Sums, Extra]:
        """`read_tokens(column, plus, extra)` gives a piece of each source, and updates `extra`."""
        tiles, columns = self.tiles, weight.shape[1]
        offsets = range(0, tiles.unroll * tiles.step, tiles.step)
        trips = columns // (tiles.cluster * offsets.stop)

        def include(trip: Any, carry: tuple[Sums, Extra]) -> tuple[Sums, Extra]:
            sums, extra = carry
            column = self.first_column(columns) + trip * offsets.stop
            steps = [
                self.read_weights(weight, first_pair, column, plus=plus, gated=gated)
                for plus in offsets
            ]
            ours = []
            for plus in offsets[:: tiles.sharing]:
                pieces, extra = read_tokens(column + self.row_group * tiles.step, plus, extra)
                ours.append(pieces)
            for weights, pieces in zip(steps, self._exchange(ours), strict=True):
                sums = add_products(sums, weights, pieces)
            return sums, extra

        start = [self.zeros()] * tiles.rows, extra
        return include(0, start) if trips == 1 else lax.fori_loop(0, trips, include, start)

    def multiply_rows(self, weight: Any, first_pair: Any, x: Any, *, start: Any = 0) -> Sums:
        """`multiply` for tokens that are plain rows of `x` [T, width], from column `start` on."""

        def read_tokens(column: Word, plus: int, _: None) -> tuple[list[Piece], None]:
            offsets = [token * x.shape[1] + start + column for token in self.sources]
            return [read_piece(x, offset, plus) for offset in offsets], None

        return self.multiply(weight, first_pair, read_tokens, None)[0]

    def _exchange(self, ours: list[list[Piece]]) -> Iterator[list[Piece]]:
        """The tokens' pieces for each step. Warps that share columns have read them in turn."""
        sharing, slot_tiles = self.tiles.sharing, len(self.sources)
        if sharing == 1:
            yield from ours
            return
        size = THREADS * WORDS
        lanes.synchronize()  # every warp has read the previous pieces
        for index, piece in enumerate(piece for pieces in ours for piece in pieces):
            place = self.thread * WORDS + index * size
            lanes.send(self.token_pieces, place, piece, self.thread >= 0)
        lanes.synchronize()
        start = (self.thread - self.row_group * LANES) * WORDS
        for step in range(self.tiles.unroll):
            first = step // sharing * slot_tiles * size + step % sharing * LANES * WORDS
            yield [
                lanes.receive(self.token_pieces, start, plus=first + tile * size, words=WORDS)
                for tile in range(slot_tiles)
            ]

    def send(self, sums: Sums) -> None:
        tiles = self.tiles
        sender = lax.div(self.warp, tiles.sharing)
        for row_tile, row_sums in enumerate(sums):
            pair = self.pair + 8 * row_tile
            owner = lax.div(pair, tiles.owned_pairs) if tiles.cluster > 1 else None
            place = sender * (self.tokens * tiles.pitch) + 2 * (pair & (tiles.owned_pairs - 1))
            for token, values in self.by_token(row_sums):
                offset = place + token * tiles.pitch
                lanes.send(self.inbox, offset, values, token < self.tokens, owner)

    def by_token(self, row_sums: list[list[Real]]) -> Iterator[tuple[Word, list[Real]]]:
        """A row tile's registers, as tokens and their pairs. A token may be past the last."""
        for slot_tile, registers in enumerate(row_sums):
            for side in range(min(2, self.tokens)):
                yield 2 * self.in_quad + (SLOTS * slot_tile + side), registers[side::2]

    def wait(self) -> None:
        if self.tiles.cluster > 1:
            lanes.synchronize_cluster()
        else:
            lanes.synchronize()

    def outputs(self) -> Iterator[tuple[Word, Word, Mask]]:
        """The token, pair and liveness of each `Total` that `totals` will give."""
        owned = self.tiles.owned_pairs
        for index in range(pl.cdiv(self.tokens * owned, THREADS)):
            item = self.thread + index * THREADS
            token = lax.div(item, owned)
            pair = self.member * owned + (item & (owned - 1))
            yield jnp.minimum(token, self.tokens - 1), pair, token < self.tokens

    def totals(self) -> Iterator[Total]:
        """Call `wait` first."""
        tiles = self.tiles
        for token, pair, live in self.outputs():
            place = token * tiles.pitch + 2 * (pair & (tiles.owned_pairs - 1))
            parts = [
                lanes.receive(self.inbox, place, plus=sender * self.tokens * tiles.pitch, words=2)
                for sender in range(tiles.senders)
            ]
            yield Total(token, pair, live, *map(add_up, zip(*parts, strict=True)))


def group_of[Refs](refs: Refs, index: Any, size: int) -> Refs:
    """One group of these refs' tokens."""

    def part(ref: Any) -> Any:
        return ref.at[pl.ds(overlapping(index, size, ref.shape[0]), size)]

    return jax.tree.map(lambda ref: ref if ref.shape[0] == size else part(ref), refs)


def read_piece(ref: Any, offsets: Word, plus: int = 0) -> Piece:
    return lanes.read(ref, offsets, plus=plus, words=WORDS)


def add_products(sums: Sums, weights: list[tuple[Piece, Piece]], pieces: list[Piece]) -> Sums:
    return [
        [add_product(total, *rows, piece) for total, piece in zip(row_sums, pieces, strict=True)]
        for row_sums, rows in zip(sums, weights, strict=True)
    ]


def add_product(total: list[Real], upper: Piece, lower: Piece, piece: Piece) -> list[Real]:
    """`mma` expects its columns in a shuffled order. Both operands skip that shuffle alike, which
    only reorders the terms of each sum."""
    for i in (0, 2):
        total = lanes.mma(total, [upper[i], lower[i], upper[i + 1], lower[i + 1]], piece[i : i + 2])
    return total


def add_up(values: Sequence[Real]) -> Real:
    """In pairs, so that few additions wait for each other."""
    if len(values) <= 2:
        return reduce(lax.add, values)
    return add_up(values[: len(values) // 2]) + add_up(values[len(values) // 2 :])


def write_pair(out: Any, total: Total, first_pair: Any) -> None:
    offset = total.token * out.shape[1] + 2 * (first_pair + total.pair)
    values = [total.first, total.second]
    words = values if out.dtype == jnp.float32 else [lanes.pack(*values)]
    lanes.write(out, offset, words, total.live)

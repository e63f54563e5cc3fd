"""A product whose tokens first get a residual addition and RMSNorm.

The norm's factor is one number for each token, so it can wait until the product is done. The
operand is the stream times the gain, and the tensor cores sum the stream's squares on the way.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes
from pallas_kernels.lanes import Real, Word
from pallas_kernels.layouts import WARPS
from pallas_kernels.thin.product import Piece, Product, Sums, Total, add_product, add_up, read_piece
from pallas_kernels.thin.tiles import SLOTS, Tiles

Squares = list[list[Real]]  # [slot tile][4 registers]


class NormInputs(NamedTuple):
    x: Any  # [T, width]; its first `inputs` columns count
    update: Any  # [T, inputs], or None
    gain: Any  # [inputs]


def scratch_type(tiles: Tiles, tokens: int) -> tuple[Any, Any]:
    return tiles.scratch_type(tokens), plgpu.SMEM((tokens * tiles.warps,), jnp.float32)


class NormedProduct(Product):
    def __init__(self, tiles: Tiles, eps: float, inputs: NormInputs, scratch: Any) -> None:
        super().__init__(tiles, inputs.x.shape[0], scratch[0])
        self.squares = scratch[1]  # [tokens, warps]; every block of the cluster gets all
        self.eps = eps
        self.inputs = inputs

    def multiply_stream(
        self, weight: Any, first_pair: Any, *, gated: bool = False
    ) -> tuple[Sums, Squares]:
        return self.multiply(weight, first_pair, self._read_tokens, self.zeros(), gated=gated)

    def normed_totals(self, sums: Sums, squares: Squares) -> Iterator[Total]:
        """Sends this warp's partial sums, and waits for the others'."""
        self.send(sums)
        self._send_squares(squares)
        self.wait()
        for total in self.totals():
            factor = self.factor(total.token)
            yield total._replace(first=total.first * factor, second=total.second * factor)

    def factor(self, token: Word) -> Real:
        """Only after `normed_totals`."""
        warps = self.tiles.warps
        parts = [
            add_up(lanes.receive(self.squares, token * warps, plus=first, words=WARPS))
            for first in range(0, warps, WARPS)
        ]
        return lax.rsqrt(add_up(parts) * (1 / self.inputs.gain.shape[0]) + self.eps)

    def read_stream(self, token: Word, column: Word, plus: int = 0) -> Piece:
        x, update, _ = self.inputs
        offset = token * x.shape[1] + column
        piece = read_piece(x, offset, plus)
        if update is None:
            return piece
        return list(map(lanes.add_pairs, piece, read_piece(update, offset, plus)))

    def _read_tokens(
        self, column: Word, plus: int, squares: Squares
    ) -> tuple[list[Piece], Squares]:
        gain = read_piece(self.inputs.gain, column, plus)
        pieces = [self.read_stream(token, column, plus) for token in self.sources]
        # The tokens times themselves. The diagonal holds their sums of squares.
        squares = [add_product(total, x, x, x) for total, x in zip(squares, pieces, strict=True)]
        return [list(map(lanes.multiply_pairs, piece, gain)) for piece in pieces], squares

    def _send_squares(self, squares: Squares) -> None:
        tiles = self.tiles
        for slot_tile, registers in enumerate(squares):
            token = self.quad + SLOTS * slot_tile
            on_diagonal = (self.quad >> 1 == self.in_quad) & (token < self.tokens)
            value = jnp.where(self.quad & 1 == 0, registers[0], registers[1])
            offset = token * tiles.warps + self.warp
            for member in range(tiles.cluster):
                block = lanes.each(member) if tiles.cluster > 1 else None
                lanes.send(self.squares, offset, [value], on_diagonal, block)

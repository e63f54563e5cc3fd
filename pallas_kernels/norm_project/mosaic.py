"""A residual addition, RMSNorm and the products that follow, in one launch.

The norm's factor is one number for each token, so it can wait until the products are done. Their
operand is the stream times the gain, and the tensor cores sum the stream's squares on the way.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import lanes
from pallas_kernels.lanes import Mask, Real, Word
from pallas_kernels.layouts import THREADS, WARPS
from pallas_kernels.norm_project.xla import Projected
from pallas_kernels.thin.product import Piece, Product, add_product, add_up, read_piece, write_pair
from pallas_kernels.thin.tiles import PIECE, SLOTS, Tiles

Squares = list[list[Real]]  # [slot tile][4 registers]


class _Inputs(NamedTuple):
    x: Any
    update: Any
    gain: Any
    weight: Any
    gate_up: Any


@partial(jax.jit, static_argnames=("eps", "out_dtype", "tiles"))
def norm_project(
    x: Float[Array, "T width"],
    update: Float[Array, "T width"] | None,
    gain: Float[Array, "inputs"],
    weight: Float[Array, "outputs inputs"] | None,
    gate_up: Float[Array, "2*ffn inputs"] | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
    tiles: Tiles,
) -> Projected:
    tokens = len(x)

    def rows(width: int, dtype: DTypeLike = x.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tokens, width), dtype)

    out_type = Projected(
        stream=None if update is None else rows(len(gain)),
        normed=None if gate_up is None or weight is None else rows(len(gain)),
        product=None if weight is None else rows(len(weight), out_dtype),
        activations=None if gate_up is None else rows(len(gate_up) // 2),
    )
    inputs = _Inputs(x, update, gain, weight, gate_up)
    [out] = lanes.kernel(
        lambda *refs: _Block(tiles, eps, *refs).run(),
        out_type=[out_type],
        scratch_types=[
            tiles.scratch_type(tokens),
            plgpu.SMEM((tokens * tiles.warps,), jnp.float32),
        ],
        kernel_name="norm_project",
        **tiles.grid(rows=_clusters(weight, tiles) + _clusters(gate_up, tiles)),
    )(inputs)
    return out._replace(stream=x) if update is None else out


def _clusters(matrix: Any, tiles: Tiles) -> int:
    return 0 if matrix is None else matrix.shape[0] // (2 * tiles.pairs)


class _Block:
    """The first clusters take rows of `weight`, and the others rows of `gate_up`."""

    def __init__(
        self, tiles: Tiles, eps: float, inputs: _Inputs, out: Any, scratch: Any, squares: Any
    ) -> None:
        self.tiles = tiles
        self.eps = eps
        self.inputs = inputs
        self.out = out
        self.squares = squares  # [tokens, warps]; every block of the cluster gets all
        self.product = Product(tiles, inputs.x.shape[0], scratch)
        self.columns = inputs.gain.shape[0]
        self.cluster = lax.axis_index("rows")

    def run(self) -> None:
        plain = _clusters(self.inputs.weight, self.tiles)
        if self.inputs.gate_up is None:
            self.project(self.cluster, gated=False)
        elif self.inputs.weight is None:
            self.project(self.cluster, gated=True)
        else:
            pl.when(self.cluster < plain)(lambda: self.project(self.cluster, gated=False))
            pl.when(self.cluster >= plain)(lambda: self.project(self.cluster - plain, gated=True))

    def project(self, cluster: Array, *, gated: bool) -> None:
        product, out = self.product, self.out
        matrix = self.inputs.gate_up if gated else self.inputs.weight
        first_pair = cluster * self.tiles.pairs
        sums, squares = product.multiply(
            matrix, first_pair, self.read_tokens, product.zeros(), gated=gated
        )
        share = [
            (token, column, live, self.read_stream(token, column), self.read_gain(column))
            for token, column, live in self.share_of_stream()
        ]
        product.send(sums)
        self.send_squares(squares)
        product.wait()

        for total in product.totals():
            factor = self.factor(total.token)
            first, second = total.first * factor, total.second * factor
            if gated:
                offset = total.token * out.activations.shape[1] + first_pair + total.pair
                activation = lanes.silu(first) * second
                lanes.write_half(out.activations, offset, activation, total.live)
            else:
                write_pair(out.product, total._replace(first=first, second=second), first_pair)
        for token, column, live, stream, gain in share:
            offset = token * self.columns + column
            if out.stream is not None:
                lanes.write(out.stream, offset, stream, live)
            if out.normed is not None:
                factor = self.factor(token)
                scaled = [lanes.pack(*(x * factor for x in lanes.unpack(word))) for word in stream]
                lanes.write(out.normed, offset, list(map(lanes.multiply_pairs, scaled, gain)), live)

    def share_of_stream(self) -> Iterator[tuple[Word, Word, Mask]]:
        """The token, column and liveness of each piece that this thread writes out."""
        if self.out.stream is None and self.out.normed is None:
            return
        product, tiles = self.product, self.tiles
        clusters = _clusters(self.inputs.weight, tiles) + _clusters(self.inputs.gate_up, tiles)
        thread = (self.cluster * tiles.cluster + product.member) * THREADS + product.thread
        pieces_a_token = self.columns // PIECE
        pieces = product.tokens * pieces_a_token
        for first in range(0, pieces, clusters * tiles.cluster * THREADS):
            piece = jnp.minimum(thread + first, pieces - 1)
            token = lax.div(piece, pieces_a_token)
            yield token, (piece - token * pieces_a_token) * PIECE, thread + first < pieces

    def read_gain(self, column: Word, plus: int = 0) -> Piece:
        return read_piece(self.inputs.gain, column, plus)

    def read_stream(self, token: Word, column: Word, plus: int = 0) -> Piece:
        x, update = self.inputs.x, self.inputs.update
        offset = token * x.shape[1] + column
        piece = read_piece(x, offset, plus)
        if update is None:
            return piece
        return list(map(lanes.add_pairs, piece, read_piece(update, offset, plus)))

    def read_tokens(self, column: Word, plus: int, squares: Squares) -> tuple[list[Piece], Squares]:
        gain = self.read_gain(column, plus)
        pieces = [self.read_stream(token, column, plus) for token in self.product.sources]
        # The tokens times themselves. The diagonal holds their sums of squares.
        squares = [add_product(total, x, x, x) for total, x in zip(squares, pieces, strict=True)]
        return [list(map(lanes.multiply_pairs, piece, gain)) for piece in pieces], squares

    def send_squares(self, squares: Squares) -> None:
        product, tiles = self.product, self.tiles
        for slot_tile, registers in enumerate(squares):
            token = product.quad + SLOTS * slot_tile
            on_diagonal = (product.quad >> 1 == product.in_quad) & (token < product.tokens)
            value = jnp.where(product.quad & 1 == 0, registers[0], registers[1])
            offset = token * tiles.warps + product.warp
            for member in range(tiles.cluster):
                block = lanes.each(member) if tiles.cluster > 1 else None
                lanes.send(self.squares, offset, [value], on_diagonal, block)

    def factor(self, token: Word) -> Real:
        warps = self.tiles.warps
        parts = [
            add_up(lanes.receive(self.squares, token * warps, plus=first, words=WARPS))
            for first in range(0, warps, WARPS)
        ]
        return lax.rsqrt(add_up(parts) * (1 / self.columns) + self.eps)

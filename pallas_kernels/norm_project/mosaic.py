"""A residual addition, RMSNorm and the products that follow, in one launch, for a few tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import lanes
from pallas_kernels.lanes import Mask, Word
from pallas_kernels.layouts import THREADS
from pallas_kernels.norm_project.xla import Projected
from pallas_kernels.thin import normed
from pallas_kernels.thin.normed import NormedProduct, NormInputs
from pallas_kernels.thin.product import read_piece, write_pair
from pallas_kernels.thin.tiles import PIECE, Tiles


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
    [out] = lanes.kernel(
        lambda *refs: _Block(tiles, eps, *refs).run(),
        out_type=[out_type],
        scratch_types=[normed.scratch_type(tiles, tokens)],
        kernel_name="norm_project",
        **tiles.grid(rows=_clusters(weight, tiles) + _clusters(gate_up, tiles)),
    )(NormInputs(x, update, gain), (weight, gate_up))
    return out._replace(stream=x) if update is None else out


def _clusters(matrix: Any, tiles: Tiles) -> int:
    return 0 if matrix is None else matrix.shape[0] // (2 * tiles.pairs)


class _Block:
    """The first clusters take rows of `weight`, and the others rows of `gate_up`."""

    def __init__(
        self, tiles: Tiles, eps: float, inputs: NormInputs, matrices: Any, out: Any, scratch: Any
    ) -> None:
        self.tiles = tiles
        self.gain = inputs.gain
        self.weight, self.gate_up = matrices
        self.out = out
        self.product = NormedProduct(tiles, eps, inputs, scratch)
        self.columns = inputs.gain.shape[0]
        self.cluster = lax.axis_index("rows")

    def run(self) -> None:
        plain = _clusters(self.weight, self.tiles)
        if self.gate_up is None:
            self.project(self.cluster, gated=False)
        elif self.weight is None:
            self.project(self.cluster, gated=True)
        else:
            pl.when(self.cluster < plain)(lambda: self.project(self.cluster, gated=False))
            pl.when(self.cluster >= plain)(lambda: self.project(self.cluster - plain, gated=True))

    def project(self, cluster: Array, *, gated: bool) -> None:
        product, out = self.product, self.out
        matrix = self.gate_up if gated else self.weight
        first_pair = cluster * self.tiles.pairs
        sums, squares = product.multiply_stream(matrix, first_pair, gated=gated)
        share = [
            (token, column, live, product.read_stream(token, column), read_piece(self.gain, column))
            for token, column, live in self.share_of_stream()
        ]
        for total in product.normed_totals(sums, squares):
            if gated:
                offset = total.token * out.activations.shape[1] + first_pair + total.pair
                activation = lanes.silu(total.first) * total.second
                lanes.write_half(out.activations, offset, activation, total.live)
            else:
                write_pair(out.product, total, first_pair)
        for token, column, live, stream, gain in share:
            offset = token * self.columns + column
            if out.stream is not None:
                lanes.write(out.stream, offset, stream, live)
            if out.normed is not None:
                factor = product.factor(token)
                scaled = [lanes.pack(*(x * factor for x in lanes.unpack(word))) for word in stream]
                lanes.write(out.normed, offset, list(map(lanes.multiply_pairs, scaled, gain)), live)

    def share_of_stream(self) -> Iterator[tuple[Word, Word, Mask]]:
        """The token, column and liveness of each piece that this thread writes out."""
        if self.out.stream is None and self.out.normed is None:
            return
        product, tiles = self.product, self.tiles
        clusters = _clusters(self.weight, tiles) + _clusters(self.gate_up, tiles)
        thread = (self.cluster * tiles.cluster + product.member) * THREADS + product.thread
        pieces_a_token = self.columns // PIECE
        pieces = product.tokens * pieces_a_token
        for first in range(0, pieces, clusters * tiles.cluster * THREADS):
            piece = jnp.minimum(thread + first, pieces - 1)
            token = lax.div(piece, pieces_a_token)
            yield token, (piece - token * pieces_a_token) * PIECE, thread + first < pieces

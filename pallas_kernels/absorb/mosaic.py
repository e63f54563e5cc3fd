"""MLA's absorbed queries and cache entries, written as the attention kernel reads them.

The first blocks multiply each head's queries by its keys' up-projection. Then one block for each
token applies RoPE and the latent's norm.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels import lanes
from pallas_kernels.absorb.xla import Absorbed
from pallas_kernels.attention.geometry import BAND
from pallas_kernels.fp8.warp import Rounding
from pallas_kernels.lanes import Mask, Word
from pallas_kernels.layouts import LANES, THREADS
from pallas_kernels.thin.product import Product, add_up, group_of, write_pair
from pallas_kernels.thin.tiles import Tiles

# Tokens that a block multiplies. Short groups end sooner, and long ones read the weights less.
_SHORT_GROUP, _LONG_GROUP = 16, 32
_MOST_IN_SHORT_GROUPS = 128
_FEW_TILES = Tiles(rows=2, cluster=1, unroll=1)
_MANY_TILES = Tiles(rows=2, cluster=1, unroll=4, sharing=4)
_LATENT_PIECE = 4  # columns that a thread reads at once


class Inputs(NamedTuple):
    q: Any  # [T, H * (plain + rotary)], or None if other blocks turn the queries
    compressed: Any  # [T, width]
    gain: Any  # [rank]
    key_up: Any  # [H * rank, plain]
    turns: Any  # [T, rotary]

    @classmethod
    def of(
        cls, q: Array | None, compressed: Array, gain: Array, key_up: Array, turns: Array
    ) -> "Inputs":
        compressed, key_up, turns = (lax.collapse(x, 0, 2) for x in (compressed, key_up, turns))
        rows = None if q is None else q.reshape(len(turns), -1)
        return cls(rows, compressed, gain, key_up, turns)


def out_type(batch: int, nodes: int, heads: int, width: int) -> Any:
    padded = nodes + -nodes % BAND
    shapes = (batch * nodes, heads * width), (batch, nodes, width), (batch, padded, width)
    return Absorbed._make(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)


@partial(jax.jit, static_argnames=("eps", "interleaved", "fp8"))
def absorb(
    q: Float[Array, "B Q H plain+rotary"],
    compressed: Float[Array, "B Q width"],
    gain: Float[Array, "rank"],
    key_up: Float[Array, "H rank plain"],
    turns: Float32[Array, "B Q rotary"],
    *,
    eps: float,
    interleaved: bool,
    fp8: bool,
) -> Absorbed:
    batch, nodes, heads, _ = q.shape
    tokens = batch * nodes
    group = min(tokens, _SHORT_GROUP if tokens <= _MOST_IN_SHORT_GROUPS else _LONG_GROUP)
    tiles = _FEW_TILES if group == tokens else _MANY_TILES
    width = len(gain) + turns.shape[-1]
    inputs = Inputs.of(q, compressed, gain, key_up, turns)
    [out] = lanes.kernel(
        partial(_absorb_kernel, eps, interleaved, fp8, tiles, group),
        out_type=[out_type(batch, nodes, heads, width)],
        scratch_types=[tiles.scratch_type(group)],
        kernel_name="absorb",
        **tiles.grid(block=_product_blocks(inputs, tiles, group) + tokens),
    )(inputs)
    return out._replace(q=out.q.reshape(batch, nodes, heads, width))


def _product_blocks(inputs: Inputs, tiles: Tiles, group: int) -> int:
    return inputs.key_up.shape[0] // (2 * tiles.pairs) * pl.cdiv(inputs.q.shape[0], group)


def _absorb_kernel(
    eps: float, interleaved: bool, fp8: bool, tiles: Tiles, group: int, *refs: Any
) -> None:
    inputs, out, scratch = refs
    block = lax.axis_index("block")
    token = block - _product_blocks(inputs, tiles, group)
    pl.when(token < 0)(lambda: _multiply(block, Product(tiles, group, scratch), inputs, out))
    pl.when(token >= 0)(lambda: Token(token, interleaved, inputs, out).run(eps, fp8))


def _multiply(block: Array, product: Product, inputs: Inputs, out: Any) -> None:
    row_blocks = inputs.key_up.shape[0] // (2 * product.tiles.pairs)
    q, absorbed = group_of((inputs.q, out.q), lax.div(block, row_blocks), product.tokens)
    first_pair = lax.rem(block, row_blocks) * product.tiles.pairs
    head = lax.div(2 * first_pair, inputs.gain.shape[0])
    start = head * (inputs.key_up.shape[1] + inputs.turns.shape[1])
    product.send(product.multiply_rows(inputs.key_up, first_pair, q, start=start))
    product.wait()
    for total in product.totals():  # each earlier head leaves room for its rotary part
        write_pair(absorbed, total, first_pair + head * (inputs.turns.shape[1] // 2))


class Token:
    """All reads come before the first write, so that they wait for memory only once."""

    def __init__(self, token: Array, interleaved: bool, inputs: Inputs, out: Any) -> None:
        self.token = token
        self.interleaved = interleaved
        self.inputs = inputs
        self.out = out
        self.thread = lanes.thread_ids()
        self.rank = inputs.gain.shape[0]
        self.rotary = inputs.turns.shape[1]
        self.width = self.rank + self.rotary

    def run(self, eps: float, fp8: bool) -> None:
        inputs, rank, half = self.inputs, self.rank, self.rotary // 2
        head_dim = inputs.key_up.shape[1] + self.rotary
        heads = 0 if inputs.q is None else inputs.q.shape[1] // head_dim
        latent_start = (self.token + 1) * inputs.compressed.shape[1] - self.width
        # A thread turns two pairs, so that it has a whole word of each half of the result.
        threads_a_head = half // 2
        pair = 2 * lax.rem(self.thread, threads_a_head)
        heads_at_once = THREADS // threads_a_head
        head_numbers = [
            lax.div(self.thread, threads_a_head) + first for first in range(0, heads, heads_at_once)
        ]
        rows = [self.token * heads + jnp.minimum(head, heads - 1) for head in head_numbers]
        queries = [self.rotate(inputs.q, (row + 1) * head_dim - self.rotary, pair) for row in rows]
        key = self.rotate(inputs.compressed, latent_start + rank, pair)
        latent = self.normalise(latent_start, eps)
        if fp8:
            rounding = Rounding([word for _, words in latent for word in words])
            latent = [(column, list(map(rounding.latent, words))) for column, words in latent]
            key = [rounding.rotary(word, pair + side * half) for side, word in enumerate(key)]

        for head, row, words in zip(head_numbers, rows, queries, strict=True):
            for side, word in enumerate(words):
                offset = row * self.width + (rank + side * half) + pair
                lanes.write(self.out.q, offset, [word], head < heads)
        for side, word in enumerate(key):
            self.write_entry(pair + (rank + side * half), [word], self.thread < threads_a_head)
        for column, words in latent:
            self.write_entry(column, words, self.thread < LANES)

    def rotate(self, ref: Any, start: Any, pair: Word) -> list[Word]:
        half = self.rotary // 2
        if self.interleaved:
            firsts, seconds = lanes.interleave(*lanes.read(ref, start + 2 * pair, words=2))
        else:
            firsts, seconds = (lanes.read(ref, start + pair, plus=plus)[0] for plus in (0, half))
        place = self.token * self.rotary + pair
        cosines, sines = (
            lanes.read_reals(self.inputs.turns, place, plus=plus, words=2) for plus in (0, half)
        )
        pairs = list(zip(lanes.unpack(firsts), lanes.unpack(seconds), cosines, sines, strict=True))
        return [
            lanes.pack(*(first * cos - second * sin for first, second, cos, sin in pairs)),
            lanes.pack(*(second * cos + first * sin for first, second, cos, sin in pairs)),
        ]

    def normalise(self, start: Array, eps: float) -> list[tuple[Word, list[Word]]]:
        """Columns and their words. Each warp holds the whole latent, so none waits for another."""
        lane = self.thread & (LANES - 1)
        columns = [
            lane * _LATENT_PIECE + first for first in range(0, self.rank, LANES * _LATENT_PIECE)
        ]
        read = partial(lanes.read, words=_LATENT_PIECE // 2)
        pieces = [read(self.inputs.compressed, start + column) for column in columns]
        gains = [read(self.inputs.gain, column) for column in columns]
        squares = add_up([x * x for piece in pieces for word in piece for x in lanes.unpack(word)])
        for distance in 1, 2, 4, 8, 16:
            squares += lanes.exchange(squares, distance)
        factor = lax.rsqrt(squares * (1 / self.rank) + eps)

        def scale(word: Word, gain: Word) -> Word:
            return lanes.multiply_pairs(lanes.pack(*(x * factor for x in lanes.unpack(word))), gain)

        return [
            (column, list(map(scale, piece, gain)))
            for column, piece, gain in zip(columns, pieces, gains, strict=True)
        ]

    def write_entry(self, column: Word, words: list[Word], where: Mask) -> None:
        nodes = self.out.entries.shape[1]
        padding = self.out.new_rows.shape[1] - nodes
        lanes.write(self.out.entries, self.token * self.width + column, words, where)
        offset = (self.token + lax.div(self.token, nodes) * padding) * self.width + column
        lanes.write(self.out.new_rows, offset, words, where)
        where &= lanes.each(lax.rem(self.token, nodes)) == nodes - 1
        for row in range(1, padding + 1):
            lanes.write(self.out.new_rows, offset + row * self.width, words, where)

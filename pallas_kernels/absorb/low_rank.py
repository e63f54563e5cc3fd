"""`absorb` for a few tokens, with their low-rank queries' norm and up-projection in its launch.

A cluster takes one head of a group of tokens. Each of its blocks computes 16 of the head's plain
columns, sends them to the others, and absorbs all into its share of the latent. Further clusters
each compute two heads' rotary columns, and the last ones the cache's entries.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels import lanes
from pallas_kernels.absorb.mosaic import Inputs, Token, out_type
from pallas_kernels.absorb.xla import Absorbed
from pallas_kernels.lanes import Word
from pallas_kernels.layouts import WARPS
from pallas_kernels.thin import normed
from pallas_kernels.thin.normed import NormedProduct, NormInputs
from pallas_kernels.thin.product import Piece, Product, add_products, group_of
from pallas_kernels.thin.tiles import STEP, WORDS, Scratch, Tiles

MOST_TOKENS = 32  # each group reads the weights again, so more are faster in separate launches
_GROUP = 16  # tokens in a cluster
_RANK, _PLAIN, _ROTARY = 512, 128, 64
_CLUSTER = 8
_PITCH = _PLAIN // 2 + 16  # words for a token's plain columns; its neighbour's are in other banks
_ABSORBING = Tiles(rows=1, cluster=1, unroll=WARPS, sharing=WARPS)
_LONGEST_TRIP = 12


class LowRank(NamedTuple):
    """Queries that are still the first columns of `compressed`: their norm and up-projection."""

    gain: Float[Array, "q_rank"]
    up: Float[Array, "H*(plain+rotary) q_rank"]


def fits(q: LowRank, key_up: Float[Array, "H rank plain"], interleaved: bool) -> bool:
    heads, *sizes = key_up.shape
    return sizes == [_RANK, _PLAIN] and interleaved and heads % 2 == 0 and len(q.gain) % STEP == 0


@partial(jax.jit, static_argnames=("eps", "fp8"))
def absorb(
    q: LowRank,
    compressed: Float[Array, "B Q width"],
    gain: Float[Array, "rank"],
    key_up: Float[Array, "H rank plain"],
    turns: Float32[Array, "B Q rotary"],
    *,
    eps: float,
    fp8: bool,
) -> Absorbed:
    batch, nodes, _ = compressed.shape
    tokens, heads = batch * nodes, len(key_up)
    group = min(tokens, _GROUP)
    tiles = Tiles(rows=1, cluster=1, unroll=math.gcd(len(q.gain) // STEP, _LONGEST_TRIP))
    clusters = pl.cdiv(tokens, group) * _clusters_a_group(heads)
    [out] = lanes.kernel(
        partial(_low_rank_kernel, eps, fp8, tiles, group, clusters),
        out_type=[out_type(batch, nodes, heads, _RANK + _ROTARY)],
        scratch_types=[normed.scratch_type(tiles, group), plgpu.SMEM((group * _PITCH,), jnp.int32)],
        kernel_name="absorb_low_rank",
        **tiles._replace(cluster=_CLUSTER).grid(cluster=clusters + pl.cdiv(tokens, _CLUSTER)),
    )(q, Inputs.of(None, compressed, gain, key_up, turns))
    return out._replace(q=out.q.reshape(batch, nodes, heads, -1))


def _clusters_a_group(heads: int) -> int:
    return heads + heads // 2


def _low_rank_kernel(
    eps: float, fp8: bool, tiles: Tiles, group: int, clusters: int, *refs: Any
) -> None:
    q, inputs, out, scratch, plain = refs
    cluster = lax.axis_index("cluster")
    token = (cluster - clusters) * _CLUSTER + lax.axis_index("member")
    is_token = (token >= 0) & (token < out.q.shape[0])
    pl.when(is_token)(lambda: Token(token, True, inputs, out).run(eps, fp8))

    @pl.when(token < 0)
    def _queries() -> None:
        a_group = _clusters_a_group(inputs.key_up.shape[0] // _RANK)
        by_token = inputs.compressed, inputs.turns, out.q
        x, turns, queries = group_of(by_token, lax.div(cluster, a_group), group)
        product = NormedProduct(tiles, eps, NormInputs(x, None, q.gain), scratch)
        _Head(lax.rem(cluster, a_group), product, queries, plain).run(q.up, inputs.key_up, turns)


class _Head:
    """Both kinds of cluster run the same code, with masks, so that it is lowered only once."""

    def __init__(self, cluster: Array, product: NormedProduct, out: Any, plain: Any) -> None:
        heads = out.shape[1] // (_RANK + _ROTARY)
        self.product = product
        self.absorbing = Product(_ABSORBING, product.tokens, Scratch(None, None))
        self.out = out
        self.plain = plain  # [tokens, pitch]
        self.member = lax.axis_index("member")
        self.is_rotary = lanes.each(cluster) >= heads
        rotary_head = 2 * (cluster - heads) + (self.member >> 2)
        self.head = jnp.where(cluster < heads, cluster, rotary_head)
        # Among the pairs of the head's columns.
        first_tile = jnp.where(cluster < heads, self.member, _CLUSTER + (self.member & 3))
        self.first_pair = first_tile * product.tiles.pairs

    def run(self, q_up: Any, key_up: Any, turns: Any) -> None:
        product, half = self.product, _ROTARY // 2
        # These reads come first, so that the kernel waits for memory only once.
        weights = self.read_key_up(key_up)
        [(token, pair, _)] = product.outputs()
        turn = (self.first_pair + pair) & (half - 1)
        place = token * _ROTARY + turn
        [cos], [sin] = (lanes.read_reals(turns, place, plus=plus) for plus in (0, half))

        first_pair = self.head * ((_PLAIN + _ROTARY) // 2) + self.first_pair
        [total] = product.normed_totals(*product.multiply_stream(q_up, first_pair))
        _, _, live, first, second = total
        place = token * _PITCH + self.member * product.tiles.pairs + pair
        word = lanes.pack(first, second)
        for member in range(_CLUSTER):
            lanes.send(self.plain, place, [word], live, lanes.each(member))
        offset = self.start(token) + _RANK + turn
        lanes.write_half(self.out, offset, first * cos - second * sin, live & self.is_rotary)
        lanes.write_half(self.out, offset + half, second * cos + first * sin, live & self.is_rotary)
        lanes.synchronize_cluster()
        self.absorb(weights)

    def read_key_up(self, key_up: Any) -> list[list[tuple[Piece, Piece]]]:
        absorbing = self.absorbing
        first_pair = self.head * (_RANK // 2) + self.member * _ABSORBING.pairs
        column = absorbing.first_column(_PLAIN)
        steps = range(0, _PLAIN, _ABSORBING.step)
        return [absorbing.read_weights(key_up, first_pair, column, plus=plus) for plus in steps]

    def absorb(self, weights: list[list[tuple[Piece, Piece]]]) -> None:
        """A warp sums over all plain columns, so it writes straight from its registers."""
        absorbing = self.absorbing
        places = [token * _PITCH + absorbing.in_quad * WORDS for token in absorbing.sources]
        sums = [absorbing.zeros()]
        for step, rows in enumerate(weights):
            plus = step * _ABSORBING.step // 2
            pieces = [lanes.receive(self.plain, place, plus=plus, words=WORDS) for place in places]
            sums = add_products(sums, rows, pieces)
        column = 2 * (self.member * _ABSORBING.pairs + absorbing.pair)
        for token, pair in absorbing.by_token(sums[0]):
            live = (token < absorbing.tokens) & ~self.is_rotary
            lanes.write(self.out, self.start(token) + column, [lanes.pack(*pair)], live)

    def start(self, token: Word) -> Word:
        return token * self.out.shape[1] + self.head * (_RANK + _ROTARY)

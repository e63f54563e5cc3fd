"""For a single token: every down projection of a layer, and their sum, in one launch.

A block takes 16 outputs. Its warps take the choices in turn, and a share of the shared expert's
columns. With more tokens this is slower than two launches.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels import lanes
from pallas_kernels.experts.kernel import CHUNK, QUAD, add_unpacked, pair_columns
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed
from pallas_kernels.lanes import Real, Word
from pallas_kernels.layouts import WARPS
from pallas_kernels.thin.product import Product, read_piece, write_pair
from pallas_kernels.thin.tiles import STEP, Tiles

_CHUNKS_AT_ONCE = 8
_WORDS = GROUP // PER_WORD


def fits(tokens: int, down: Packed, shared_down: Float[Array, "hidden shared"]) -> bool:
    return tokens == 1 and shared_down.shape[1] % STEP == 0 and down.words.size < 2**31


@jax.jit
def finish(
    activations: Float[Array, "T*k width"],
    expert_ids: Int32[Array, "T k"],
    down: Packed,
    shared_activations: Float[Array, "T shared"],
    shared_down: Float[Array, "hidden shared"],
) -> Float[Array, "T hidden"]:
    hidden, shared = shared_down.shape
    tiles = Tiles(rows=1, cluster=1, unroll=math.gcd(shared // STEP, 4))
    return lanes.kernel(
        partial(_finish_kernel, tiles),
        out_type=jax.ShapeDtypeStruct((len(expert_ids), hidden), activations.dtype),
        scratch_types=[tiles.scratch_type(len(expert_ids))],
        kernel_name="experts_finish",
        **tiles.grid(rows=hidden // (2 * tiles.pairs)),
    )(activations, expert_ids, down, shared_activations, shared_down)


def _finish_kernel(tiles: Tiles, *refs: Any) -> None:
    activations, expert_ids, down, shared_activations, shared_down, out, scratch = refs
    tokens, per_token = expert_ids.shape
    choices, width = activations.shape
    product = Product(tiles, tokens, scratch)
    first_pair = lax.axis_index("rows") * tiles.pairs
    rounds = pl.cdiv(choices, WARPS)
    at_once = min(max(_CHUNKS_AT_ONCE * CHUNK // width, 1), rounds)

    def include(step: Any, sums: list[Real]) -> list[Real]:
        for index in range(at_once):
            choice = (step * at_once + index) * WARPS + product.warp
            last = jnp.minimum(choice, choices - 1)
            [expert] = lanes.read(expert_ids, last)
            live = (choice < choices) & (expert >= 0)
            row = jnp.where(live, expert, 0) * out.shape[1] + 2 * (first_pair + product.pair)
            term = _term(down, row, activations, last, product.in_quad)
            # Every slot has computed the term. Only its token's slot keeps it.
            side = lax.div(choice, per_token) - 2 * product.in_quad
            sums = [
                total + jnp.where(live & (side == register % 2), value * lanes.INT4_GAIN, 0)
                for register, (total, value) in enumerate(zip(sums, term, strict=True))
            ]
        return sums

    [[sums]] = product.multiply_rows(shared_down, first_pair, shared_activations)
    steps = pl.cdiv(rounds, at_once)
    product.send([[include(0, sums) if steps == 1 else lax.fori_loop(0, steps, include, sums)]])
    product.wait()
    for total in product.totals():
        write_pair(out, total, first_pair)


def _term(down: Packed, row: Word, activations: Any, choice: Word, in_quad: Word) -> list[Real]:
    """Two neighbouring rows, counted over all experts, times one choice's activations."""
    width = activations.shape[1]
    groups = width // GROUP
    group = row * groups + in_quad
    start = choice * width + in_quad * GROUP
    sums = [[[lanes.each(0, jnp.float32)] * 4]]
    for chunk in range(width // CHUNK):
        places = chunk * QUAD, chunk * QUAD + groups
        words = [lanes.read_once(down.words, group * _WORDS, plus=at * _WORDS) for at in places]
        scales = [lanes.read_twice(down.scales, group, plus=at) for at in places]
        factors = list(map(lanes.int4_factors, scales))
        for word in range(_WORDS):
            left = [lanes.unpack_int4(words[i][word], factors[i]) for i in range(2)]
            columns = read_piece(activations, start, chunk * CHUNK + word * PER_WORD)
            sums = add_unpacked(sums, left, [pair_columns(columns)])
    return sums[0][0]

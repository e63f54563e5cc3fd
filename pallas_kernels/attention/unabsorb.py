"""Merges the attention kernel's splits and applies each head's value projection, in one launch.

A cluster takes one head of up to eight tokens, and each of its warps 32 columns of the latent.
With few tokens the splits are many, so a tile's spare slots each merge a share of them.
"""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels import lanes
from pallas_kernels.attention.merge import Splits, merge_piece
from pallas_kernels.attention.products import ROWS
from pallas_kernels.thin import tiles as thin_tiles
from pallas_kernels.thin.product import Product, add_products, write_pair
from pallas_kernels.thin.tiles import SLOTS, STEP, Tiles

RANKS = STEP, 2 * STEP, 4 * STEP  # a block for each step
_GROUPS = 4  # of tokens; more would read the weights too often


def why_unsupported(dtype: DTypeLike, tokens: int, rank: int, value_dim: int) -> str | None:
    if rank not in RANKS:
        return f"the latent must be one of {RANKS} wide, not {rank}"
    return thin_tiles.why_unsupported(dtype, tokens, [value_dim], [rank])


@partial(jax.jit, static_argnames=("batch", "nodes"))
def unabsorb(
    splits: Splits,
    spans: Int32[Array, "units 2"],
    value_up: Float[Array, "H value rank"],
    *,
    batch: int,
    nodes: int,
) -> Float[Array, "B Q H value"]:
    heads, value_dim, rank = value_up.shape
    tokens = batch * nodes
    tiles = Tiles(rows=math.gcd(value_dim // 16, 8), cluster=rank // STEP, unroll=1)
    group = min(pl.next_power_of_2(pl.cdiv(tokens, _GROUPS)), SLOTS)
    out = lanes.kernel(
        partial(_unabsorb_kernel, tiles, group, nodes, heads),
        out_type=jax.ShapeDtypeStruct((tokens, heads * value_dim), value_up.dtype),
        scratch_types=[tiles.scratch_type(group)],
        kernel_name="unabsorb_attention",
        **tiles.grid(group=pl.cdiv(tokens, group), rows=heads * value_dim // (2 * tiles.pairs)),
    )(splits, spans, lax.collapse(value_up, 0, 2))
    return out.reshape(batch, nodes, heads, value_dim)


def _unabsorb_kernel(
    tiles: Tiles,
    group: int,
    nodes: int,
    heads: int,
    splits: Splits,
    spans: Any,
    weight: Any,
    out: Any,
    scratch: Any,
) -> None:
    tokens = out.shape[0]
    product = Product(tiles, group, scratch)
    first_token = lax.axis_index("group") * group
    first_pair = lax.axis_index("rows") * tiles.pairs
    head = lax.div(2 * first_pair, weight.shape[0] // heads)
    column = product.first_column(weight.shape[1])
    weights = product.read_weights(weight, first_pair, column)

    def locate(index: Any) -> tuple[Any, Any]:
        """The unit and the row of one of this cluster's tokens."""
        token = jnp.minimum(first_token + index, tokens - 1)
        row = lax.rem(token, nodes) * heads + head
        unit = lax.div(token, nodes) * pl.cdiv(nodes * heads, ROWS) + lax.div(row, ROWS)
        return unit, lax.rem(row, ROWS)

    most = reduce(jnp.maximum, [spans[locate(index)[0], 1] for index in range(group)])
    unit, row = locate(product.quad & (group - 1))
    first_split, count = lanes.read(spans, 2 * unit, words=2)
    piece = merge_piece(
        splits, first_split * ROWS + row, column, count, most, group.bit_length() - 1
    )
    product.send(add_products([product.zeros()] * tiles.rows, weights, [piece]))
    product.wait()
    for total in product.totals():
        token = first_token + total.token
        write_pair(out, total._replace(token=token, live=total.live & (token < tokens)), first_pair)

"""Merges the attention kernel's splits and applies each head's value projection, in one launch.

A cluster takes one head of up to eight tokens, and each of its warps 32 columns of the latent.
With few tokens the splits are many, so a tile's spare slots each merge a share of them.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Int32

from pallas_kernels import lanes
from pallas_kernels.attention.merge import AT_ONCE, Splits, merge_piece
from pallas_kernels.attention.parts import TAIL
from pallas_kernels.attention.products import ROWS
from pallas_kernels.lanes import Real, Word
from pallas_kernels.thin import tiles as thin_tiles
from pallas_kernels.thin.product import Piece, Product, add_products, read_piece, write_pair
from pallas_kernels.thin.tiles import SLOTS, STEP, Tiles

RANKS = STEP, 2 * STEP, 4 * STEP  # a cluster has one block for each `STEP` columns
_MOST_TOKENS = 64  # beyond that, a merge and then cuBLAS are faster
_GROUPS = 4  # groups of tokens; each reads the weights again, so more would be slower


class _Work(NamedTuple):
    """What a thread merges."""

    tokens: list[Array]  # all of its cluster's
    token: Word
    head: Array
    column: Word

    @property
    def log2_tokens(self) -> int:
        return len(self.tokens).bit_length() - 1


def why_unsupported(dtype: DTypeLike, tokens: int, rank: int, value_dim: int) -> str | None:
    if rank not in RANKS:
        return f"the latent must be one of {RANKS} wide, not {rank}"
    if tokens > _MOST_TOKENS:
        return f"it takes at most {_MOST_TOKENS} tokens, not {tokens}"
    return thin_tiles.why_unsupported(dtype, [value_dim], [rank])


@partial(jax.jit, static_argnames=("batch", "nodes"))
def unabsorb(
    splits: Splits,
    spans: Int32[Array, "units 4"],
    value_up: Float[Array, "H value rank"],
    *,
    batch: int,
    nodes: int,
) -> Float[Array, "B Q H value"]:
    merge = partial(_merge_splits, nodes, len(value_up))
    return _launch(merge, (splits, spans), value_up, (batch, nodes))


@jax.jit
def unabsorb_parts(
    parts: Int[Array, "parts B Q H rank+8"], value_up: Float[Array, "H value rank"]
) -> Float[Array, "B Q H value"]:
    """The splits here are packed `Part`s."""
    return _launch(_merge_parts, (parts,), value_up, parts.shape[1:3])


def _launch(
    merge: Callable[..., Piece],
    inputs: tuple[Any, ...],
    value_up: Float[Array, "H value rank"],
    shape: tuple[int, ...],
) -> Float[Array, "*shape H value"]:
    """`merge` takes a `_Work` and the inputs."""
    heads, value_dim, rank = value_up.shape
    tokens = math.prod(shape)
    tiles = Tiles(rows=math.gcd(value_dim // 16, 8), cluster=rank // STEP, unroll=1)
    group = min(pl.next_power_of_2(pl.cdiv(tokens, _GROUPS)), SLOTS)
    out = lanes.kernel(
        partial(_unabsorb_kernel, merge, tiles, group, value_dim),
        out_type=jax.ShapeDtypeStruct((tokens, heads * value_dim), value_up.dtype),
        scratch_types=[tiles.scratch_type(group)],
        kernel_name="unabsorb_attention",
        **tiles.grid(group=pl.cdiv(tokens, group), rows=heads * value_dim // (2 * tiles.pairs)),
    )(inputs, lax.collapse(value_up, 0, 2))
    return out.reshape(*shape, heads, value_dim)


def _unabsorb_kernel(
    merge: Callable[..., Piece],
    tiles: Tiles,
    group: int,
    value_dim: int,
    inputs: tuple[Any, ...],
    weight: Any,
    out: Any,
    scratch: Any,
) -> None:
    tokens = out.shape[0]
    product = Product(tiles, group, scratch)
    first_token = lax.axis_index("group") * group
    first_pair = lax.axis_index("rows") * tiles.pairs
    column = product.first_column(weight.shape[1])
    weights = product.read_weights(weight, first_pair, column)

    def token_at(index: Word | int) -> Array:
        return jnp.minimum(first_token + index, tokens - 1)

    work = _Work(
        tokens=list(map(token_at, range(group))),
        token=token_at(product.quad & (group - 1)),
        head=lax.div(2 * first_pair, value_dim),
        column=column,
    )
    product.send(add_products([product.zeros()] * tiles.rows, weights, [merge(work, *inputs)]))
    product.wait()
    for total in product.totals():
        token = first_token + total.token
        write_pair(out, total._replace(token=token, live=total.live & (token < tokens)), first_pair)


def _merge_splits(nodes: int, heads: int, work: _Work, splits: Splits, spans: Any) -> Piece:
    def unit_and_row(token: Array) -> tuple[Array, Array]:
        row = lax.rem(token, nodes) * heads + work.head
        unit = lax.div(token, nodes) * pl.cdiv(nodes * heads, ROWS) + lax.div(row, ROWS)
        return unit, lax.rem(row, ROWS)

    units = [unit_and_row(token)[0] for token in work.tokens]
    most = reduce(jnp.maximum, [spans[unit, 1] + spans[unit, 2] for unit in units])
    unit, row = unit_and_row(work.token)
    first_split, own, borrowed, jump = lanes.read(spans, 4 * unit, words=4)
    read = splits.reader(first_split * ROWS + row, work.column, own, jump)
    return merge_piece(read, own + borrowed, most, work.log2_tokens)[1]


def _merge_parts(work: _Work, parts: Any) -> Piece:
    count, batch, nodes, heads, width = parts.shape

    def read(index: Word) -> tuple[Real, Piece]:
        start = ((index * batch * nodes + work.token) * heads + work.head) * width
        [log2_sum] = lanes.read_reals(parts, start, plus=width - TAIL)
        return log2_sum, read_piece(parts, start + work.column)

    at_once = min(pl.cdiv(count, SLOTS >> work.log2_tokens), AT_ONCE)
    return merge_piece(read, count, count, work.log2_tokens, at_once)[1]

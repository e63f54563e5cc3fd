"""Paged attention in plain JAX: an online softmax over the live context, a few pages a step."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, Num

from pallas_kernels.attention.geometry import NO_SCORE, PAGE_SIZE, Geometry
from pallas_kernels.exact import einsum
from pallas_kernels.fp8.rows import holds_fp8, unpack
from pallas_kernels.varying import varying_like

_PAGES_A_STEP = 4


class _Softmax(NamedTuple):
    weighted: Float32[Array, "B kv_heads Q group value_dim"]
    row_max: Float32[Array, "B kv_heads Q group 1"]
    row_sum: Float32[Array, "B kv_heads Q group 1"]


def attend(*inputs: Array, geometry: Geometry) -> Float[Array, "B Q H value_dim"]:
    """Takes the arguments of `attend_with_log_sums`."""
    return attend_with_log_sums(*inputs, geometry=geometry)[0]


@partial(jax.jit, static_argnames="geometry")
def attend_with_log_sums(
    q: Float[Array, "B Q H key_dim"],
    new_rows: Float[Array, "B N W"],
    cache: Num[Array, "pages 64 row"],
    page_table: Int32[Array, "B P"],
    lengths: Int32[Array, "B"],
    visibility: Bool[Array, "B Q N"],
    depths: Int32[Array, "B Q"],
    *,
    geometry: Geometry,
) -> tuple[Float[Array, "B Q H value_dim"], Float32[Array, "B Q H"]]:
    batch, nodes, heads, _ = q.shape
    grouped_q = q.reshape(batch, nodes, geometry.kv_heads, -1, geometry.key_dim).swapaxes(1, 2)
    include = partial(_include, geometry, grouped_q)
    lengths = jnp.clip(lengths, 0, page_table.shape[1] * PAGE_SIZE)
    oldest = jnp.zeros_like(depths)
    if geometry.window is not None:
        oldest = jnp.maximum(lengths[:, None] + depths - geometry.window + 1, 0)
    first_page = oldest.min(1) // PAGE_SIZE
    pages_a_step = min(_PAGES_A_STEP, page_table.shape[1])

    def context_step(step: Array, softmax: _Softmax) -> _Softmax:
        columns = first_page[:, None] + step * pages_a_step + jnp.arange(pages_a_step)
        pages = jnp.take_along_axis(page_table, columns, 1, mode="clip")
        positions = (columns[..., None] * PAGE_SIZE + jnp.arange(PAGE_SIZE)).reshape(batch, -1)
        live = positions < lengths[:, None]
        rows = cache.at[pages].get(mode="clip").reshape(*live.shape, -1)
        if holds_fp8(cache):
            rows = unpack(rows, geometry.value_dim, q.dtype)
        # A zero weight does not silence NaN, so dead rows are cleared as well as masked.
        rows = jnp.where(live[..., None], rows, 0)
        return include(softmax, rows, live[:, None] & (positions[:, None] >= oldest[..., None]))

    zeros = jnp.zeros((*grouped_q.shape[:-1], 1), jnp.float32)
    softmax = include(_Softmax(zeros, zeros + NO_SCORE, zeros), new_rows, visibility)
    softmax = varying_like(softmax, q, new_rows, cache, page_table, lengths, visibility, depths)
    steps = -(-(lengths - first_page * PAGE_SIZE).max() // (pages_a_step * PAGE_SIZE))
    softmax = lax.fori_loop(0, steps, context_step, softmax)
    row_sum = jnp.where(softmax.row_sum == 0, 1, softmax.row_sum)
    out = (softmax.weighted / row_sum).swapaxes(1, 2).reshape(batch, nodes, heads, -1)
    log_sums = (softmax.row_max + jnp.log(row_sum)).swapaxes(1, 2).reshape(batch, nodes, heads)
    return out.astype(q.dtype), log_sums


def _include(
    geometry: Geometry,
    q: Float[Array, "B kv_heads Q group key_dim"],
    softmax: _Softmax,
    rows: Float[Array, "B N W"],
    mask: Bool[Array, "B Q N"],
) -> _Softmax:
    spans = rows.reshape(*rows.shape[:2], geometry.kv_heads, geometry.span)
    keys = spans[..., : geometry.key_dim]
    values = spans[..., geometry.value_start :][..., : geometry.value_dim]
    scores = einsum("bhqgd,bnhd->bhqgn", q, keys) * geometry.scale
    scores = jnp.where(mask[:, None, :, None], scores, -jnp.inf)
    row_max = jnp.maximum(softmax.row_max, scores.max(-1, keepdims=True))
    decay, weights = jnp.exp(softmax.row_max - row_max), jnp.exp(scores - row_max)
    weighted = einsum("bhqgn,bnhd->bhqgd", weights.astype(rows.dtype), values)
    return _Softmax(
        softmax.weighted * decay + weighted,
        row_max,
        softmax.row_sum * decay + weights.sum(-1, keepdims=True),
    )

"""MLA attention to a part of the keys, in a form that merges with the other parts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int, Int32

from pallas_kernels.attention import attention_backend, check_context, mosaic, xla
from pallas_kernels.attention import unabsorb as unabsorbing
from pallas_kernels.attention.geometry import NO_SCORE, Geometry
from pallas_kernels.attention.merge import Splits, merge_splits
from pallas_kernels.attention.plan import Plan
from pallas_kernels.attention.products import ROWS
from pallas_kernels.attention.unabsorb import unabsorb
from pallas_kernels.backends import Backend, current_card, may_use_mosaic
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.exact import einsum
from pallas_kernels.varying import varying_like


class Partial(NamedTuple):
    """A query that saw no key has zero outputs, and a finite log-sum that any real one dwarfs."""

    outputs: Float[Array, "*queries value_dim"]  # normalised over this part's keys
    log_sums: Float32[Array, "*queries"]  # the log-sum-exp of those keys' scores


def partial_attention(
    q: Float[Array, "B Q H W"],
    tree_kv: Float[Array, "B Q W"],
    cache: Float[Array, "pages 64 W"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    *,
    scale: float,
    value_dim: int,
    backend: Backend = "auto",
) -> Partial:
    """`verify_attention`, with the log-sum-exps that `merge_and_project` needs."""
    check = Arguments("partial_attention")
    q = check.array("q", q, "B Q H W", *FLOATS)
    tree_kv = check.array("tree_kv", tree_kv, "B Q W", q.dtype)
    context = check_context(check, q.dtype, cache, page_table, lengths, visibility)
    batch, nodes, _, width = q.shape
    geometry = Geometry.latent(width, value_dim, float(scale))
    with jax.enable_x64(False):
        inputs = q, tree_kv, *context, jnp.zeros((batch, nodes), jnp.int32)
        if attention_backend("partial_attention", backend, q.dtype, geometry) == "mosaic":
            partial = _with_mosaic(*inputs, geometry=geometry)
        else:
            partial = Partial(*xla.attend_with_log_sums(*inputs, geometry=geometry))
        return varying_like(partial, *inputs)


def merge_and_project(
    parts: Partial, value_up: Float[Array, "H value rank"], *, backend: Backend = "auto"
) -> Float[Array, "B Q H value"]:
    """Merges results [parts, B, Q, H] for disjoint sets of keys, and applies `value_up`."""
    _, batch, nodes, heads, rank = parts.outputs.shape
    dtype = parts.outputs.dtype
    tokens = batch * nodes
    if may_use_mosaic(backend, unabsorbing.why_unsupported(dtype, tokens, rank, value_up.shape[1])):
        with jax.enable_x64(False):
            values = unabsorb(*_as_splits(parts), value_up, batch=1, nodes=tokens)
            return varying_like(values.reshape(batch, nodes, heads, -1), *parts, value_up)
    weights = jax.nn.softmax(parts.log_sums, axis=0)[..., None]
    mixed = (weights * parts.outputs.astype(jnp.float32)).sum(0).astype(dtype)
    return einsum("bqhc,hdc->bqhd", mixed, value_up).astype(dtype)


def _as_splits(parts: Partial) -> tuple[Splits, Int32[Array, "units 2"]]:
    """As the attention kernel would leave them, if all tokens were one request's."""

    def in_blocks(array: Array) -> Array:
        rows = lax.collapse(array, 1, 4)
        padding = [(0, 0), (0, -rows.shape[1] % ROWS)] + [(0, 0)] * (rows.ndim - 2)
        units = jnp.pad(rows, padding).reshape(count, -1, ROWS, *rows.shape[2:])
        return lax.collapse(units.swapaxes(0, 1), 0, 2)

    count = len(parts.outputs)
    log2_sums = jnp.maximum(parts.log_sums / math.log(2), NO_SCORE)
    splits = Splits(in_blocks(parts.outputs), in_blocks(log2_sums))
    spans = [(first, count) for first in range(0, len(splits.outputs), count)]
    return splits, jnp.array(spans, jnp.int32)


def _with_mosaic(q: Float[Array, "B Q H W"], *inputs: Array, geometry: Geometry) -> Partial:
    batch, nodes, heads, _ = q.shape
    card = current_card()
    splits, plan = mosaic.attend_in_splits(q, *inputs, geometry=geometry, card=card)
    outputs = merge_splits(splits, plan, batch=batch, nodes=nodes, kv_heads=1, group=heads)
    log_sums = _log_sums(splits, plan, card.multiprocessors).reshape(batch, -1)
    return Partial(outputs, log_sums[:, : nodes * heads].reshape(batch, nodes, heads))


def _log_sums(splits: Splits, plan: Plan, multiprocessors: int) -> Float32[Array, "units 64"]:
    """Over each unit's splits. A segment sum would add them in a different order each time."""
    first_splits, counts = jnp.split(plan.spans, 2, 1)
    index = jnp.arange(min(len(plan.tasks) - len(plan.spans) + 1, multiprocessors))
    log2_sums = splits.log2_sums.at[first_splits + index].get(mode="clip")
    log2_sums = jnp.where((index < counts)[..., None], log2_sums, -jnp.inf)
    # One launch, where `logsumexp` takes three to five.
    return lax.reduce(log2_sums, -jnp.inf, jnp.logaddexp2, [1]) * math.log(2)

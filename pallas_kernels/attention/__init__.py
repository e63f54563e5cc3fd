"""Attention over a paged cache plus a few new rows that are not in the cache yet."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Num

from pallas_kernels.attention import mosaic, xla
from pallas_kernels.attention.geometry import PAGE_SIZE, Geometry
from pallas_kernels.backends import Backend, ChosenBackend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.fp8 import rows as fp8_rows
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like


def attention_backend(
    op: str, backend: Backend, dtype: DTypeLike, geometry: Geometry, fp8: bool = False
) -> ChosenBackend:
    return choose_backend(op, backend, unsupported=mosaic.why_unsupported(dtype, geometry, fp8))


@recordable
def verify_attention(
    q: Float[Array, "B Q H W"],
    tree_kv: Float[Array, "B Q W"],
    cache: Num[Array, "pages 64 row"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    *,
    scale: float,
    value_dim: int = 512,
    backend: Backend = "auto",
) -> Float[Array, "B Q H value_dim"]:
    """Absorbed MLA attention of every tree node over the cached context and the tree.

    Args:
        q: absorbed queries, bfloat16 or float32. W is 576 for Kimi K2.6.
        tree_kv: the nodes' own latent rows. A row is its key; its first `value_dim` entries
            are its value. They must be finite, even where `visibility` hides them.
        cache: latent rows in pages of 64 tokens. It is only read. As int16, it holds the FP8
            rows of `pallas_kernels.fp8.rows`, whose latent is the value.
        page_table: each request's pages in order. Entries past its length are ignored.
        lengths: cached tokens of each request, at most 64 * P. Whatever lies past them,
            even NaN, has no effect.
        visibility: which nodes each node sees. A node that sees nothing at all gives zeros.
        scale: multiplies the scores.
        backend: "mosaic" (bfloat16 only), "xla", or "auto" for Mosaic wherever it can run.
    """
    check = Arguments("verify_attention")
    q = check.array("q", q, "B Q H W", *FLOATS)
    tree_kv = check.array("tree_kv", tree_kv, "B Q W", q.dtype)
    value_dim = check.static_int("value_dim", value_dim, 1, q.shape[-1])
    cache = check_latent_cache(check, cache, q.dtype, q.shape[-1], value_dim)
    context = cache, *check_context(check, page_table, lengths, visibility)
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise TypeError(f"verify_attention: scale must be a static finite number, got {scale!r}")
    geometry = Geometry.latent(q.shape[-1], value_dim, float(scale))
    depths = jnp.zeros(q.shape[:2], jnp.int32)
    return _attend("verify_attention", backend, geometry, q, tree_kv, *context, depths)


@recordable
def grouped_attention(
    q: Float[Array, "B Q H head_dim"],
    new_kv: Float[Array, "B Q W"],
    cache: Float[Array, "pages 64 W"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    depths: Int[Array, "B Q"],
    *,
    window: int | None = None,
    backend: Backend = "auto",
) -> Float[Array, "B Q H head_dim"]:
    """Grouped-query attention, with the arguments of `verify_attention`.

    A row holds each key-value head's key and then its value. Query i sits at position
    `lengths + depths[i]`, and sees only keys that are fewer than `window` positions away.
    """
    check = Arguments("grouped_attention")
    q = check.array("q", q, "B Q H head_dim", *FLOATS)
    new_kv = check.array("new_kv", new_kv, "B Q W", q.dtype)
    cache = check.array("cache", cache, f"pages {PAGE_SIZE} W", q.dtype)
    *context, visibility = cache, *check_context(check, page_table, lengths, visibility)
    depths = check.integers("depths", depths, "B Q")
    heads, head_dim = q.shape[2:]
    kv_heads, rest = divmod(new_kv.shape[-1], 2 * head_dim)
    if rest or heads % kv_heads:
        raise ValueError(
            f"grouped_attention: new_kv's width {new_kv.shape[-1]} does not hold a number of "
            f"key-value heads of {head_dim} that divides q's {heads} heads"
        )
    if window is not None:
        window = check.static_int("window", window, 1, 2**30)
        visibility &= jnp.abs(depths[:, :, None] - depths[:, None, :]) < window
    geometry = Geometry.grouped(kv_heads, head_dim, window)
    return _attend("grouped_attention", backend, geometry, q, new_kv, *context, visibility, depths)


def check_latent_cache(
    check: Arguments, cache: Any, dtype: DTypeLike, width: int, rank: int
) -> Array:
    """It holds entries of `width` values as they are, or as FP8 rows."""
    if getattr(cache, "dtype", None) == fp8_rows.DTYPE and fp8_rows.can_hold(width, rank):
        shape = f"pages {PAGE_SIZE} {fp8_rows.row_width(width, rank)}"
        return check.array("cache", cache, shape, fp8_rows.DTYPE)
    return check.array("cache", cache, f"pages {PAGE_SIZE} W", dtype)


def check_context(
    check: Arguments, page_table: Any, lengths: Any, visibility: Any, new: str = "Q"
) -> tuple[Array, ...]:
    """`new` names the axis of the new entries."""
    page_table = check.integers("page_table", page_table, "B P")
    lengths = check.integers("lengths", lengths, "B")
    visibility = check.array("visibility", visibility, f"B Q {new}", jnp.bool_)
    return page_table, lengths, visibility


def _attend(op: str, backend: Backend, geometry: Geometry, q: Array, *inputs: Array) -> Array:
    attend: Callable[..., Array] = xla.attend
    fp8 = fp8_rows.holds_fp8(inputs[1])
    if attention_backend(op, backend, q.dtype, geometry, fp8) == "mosaic":
        attend = partial(mosaic.attend, card=current_card())
    with jax.enable_x64(False):
        return varying_like(attend(q, *inputs, geometry=geometry), q, *inputs)

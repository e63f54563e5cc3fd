"""MLA attention to a part of the keys, in a form that merges with the other parts."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Num

from pallas_kernels.attention import (
    attention_backend,
    check_context,
    check_latent_cache,
    merge,
    mosaic,
    xla,
)
from pallas_kernels.attention import unabsorb as unabsorbing
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.attention.parts import TAIL, Part, word_type
from pallas_kernels.attention.unabsorb import unabsorb_parts
from pallas_kernels.backends import Backend, current_card, may_use_mosaic
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.exact import einsum
from pallas_kernels.fp8.rows import holds_fp8
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like


@recordable
def partial_attention(
    q: Float[Array, "B Q H W"],
    tree_kv: Float[Array, "B N W"],
    cache: Num[Array, "pages 64 row"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q N"],
    *,
    scale: float,
    value_dim: int,
    backend: Backend = "auto",
) -> Int[Array, "B Q H value_dim+8"]:
    """`verify_attention` as a packed `Part`. The queries need not be the new entries' own."""
    check = Arguments("partial_attention")
    q = check.array("q", q, "B Q H W", *FLOATS)
    tree_kv = check.array("tree_kv", tree_kv, "B N W", q.dtype)
    batch, queries, heads, width = q.shape
    cache = check_latent_cache(check, cache, q.dtype, width, value_dim)
    context = cache, *check_context(check, page_table, lengths, visibility, new="N")
    geometry = Geometry.latent(width, value_dim, float(scale))
    chosen = attention_backend("partial_attention", backend, q.dtype, geometry, holds_fp8(cache))
    with jax.enable_x64(False):
        inputs = q, tree_kv, *context, jnp.zeros((batch, queries), jnp.int32)
        if chosen == "mosaic":
            splits, plan = mosaic.attend_in_splits(*inputs, geometry=geometry, card=current_card())
            shape = batch, queries, heads
            part = merge.merge(splits, plan.tasks, shape=shape, group=heads, as_part=True)
        else:
            outputs, log_sums = xla.attend_with_log_sums(*inputs, geometry=geometry)
            part = Part(outputs, log_sums / math.log(2)).pack()
        return varying_like(part, *inputs)


@recordable
def merge_and_project(
    parts: Int[Array, "parts B Q H rank+8"],
    value_up: Float[Array, "H value rank"],
    *,
    backend: Backend = "auto",
) -> Float[Array, "B Q H value"]:
    """Merges the results for disjoint sets of keys, and applies `value_up`."""
    check = Arguments("merge_and_project")
    value_up = check.array("value_up", value_up, "H value rank", *FLOATS)
    _, value_dim, rank = value_up.shape
    dtype = value_up.dtype
    parts = check.array("parts", parts, f"parts B Q H {rank + TAIL}", word_type(dtype))
    tokens = math.prod(parts.shape[1:3])
    if may_use_mosaic(backend, unabsorbing.why_unsupported(dtype, tokens, rank, value_dim)):
        with jax.enable_x64(False):
            return varying_like(unabsorb_parts(parts, value_up), parts, value_up)
    outputs, log2_sums = Part.unpack(parts, dtype)
    weights = jnp.exp2(log2_sums - log2_sums.max(0))[..., None]
    mixed = (weights / weights.sum(0) * outputs.astype(jnp.float32)).sum(0).astype(dtype)
    return einsum("bqhc,hdc->bqhd", mixed, value_up).astype(dtype)

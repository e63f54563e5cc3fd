"""MLA's attention together with its value projection."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Num

from pallas_kernels.attention import check_context, check_latent_cache, mosaic, verify_attention
from pallas_kernels.attention import unabsorb as unabsorbing
from pallas_kernels.attention.geometry import BAND, Geometry
from pallas_kernels.attention.unabsorb import unabsorb
from pallas_kernels.backends import Backend, current_card, may_use_mosaic
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.fp8.rows import holds_fp8
from pallas_kernels.matmul import contract
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like


@recordable
def latent_attention(
    q: Float[Array, "B Q H W"],
    new_rows: Float[Array, "B Q+padding W"],
    cache: Num[Array, "pages 64 row"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    value_up: Float[Array, "H value rank"],
    *,
    scale: float,
    backend: Backend = "auto",
) -> Float[Array, "B Q H value"]:
    """`verify_attention` of `absorb`'s results, times each head's `value_up`.

    `backend` is attention's. For few tokens, the kernel that merges its splits also projects.
    """
    check = Arguments("latent_attention")
    q = check.array("q", q, "B Q H W", *FLOATS)
    batch, nodes, _, width = q.shape
    new_rows = check.array("new_rows", new_rows, f"B {nodes + -nodes % BAND} W", q.dtype)
    value_up = check.array("value_up", value_up, "H value rank", q.dtype)
    _, value_dim, rank = value_up.shape
    cache = check_latent_cache(check, cache, q.dtype, width, rank)
    context = cache, *check_context(check, page_table, lengths, visibility)
    geometry = Geometry.latent(width, rank, float(scale))
    unsupported = mosaic.why_unsupported(q.dtype, geometry, holds_fp8(cache))
    unsupported = unsupported or unabsorbing.why_unsupported(
        q.dtype, batch * nodes, rank, value_dim
    )
    if not may_use_mosaic(backend, unsupported):
        entries = new_rows[:, :nodes]
        mixed = verify_attention(q, entries, *context, scale=scale, value_dim=rank, backend=backend)
        return contract("bqhc,hdc->bqhd", mixed, value_up)
    with jax.enable_x64(False):
        inputs = q, new_rows, *context, jnp.zeros((batch, nodes), jnp.int32)
        splits, plan = mosaic.attend_in_splits(*inputs, geometry=geometry, card=current_card())
        out = unabsorb(splits, plan.spans, value_up, batch=batch, nodes=nodes)
        return varying_like(out, *inputs, value_up)

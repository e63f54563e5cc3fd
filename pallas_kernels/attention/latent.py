"""MLA's attention together with its value projection, for the fused layer."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.attention import check_context, mosaic, xla
from pallas_kernels.attention import unabsorb as unabsorbing
from pallas_kernels.attention.geometry import BAND, Geometry
from pallas_kernels.attention.unabsorb import unabsorb
from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.exact import einsum
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like


def why_unsupported(
    dtype: DTypeLike, tokens: int, geometry: Geometry, value_dim: int
) -> str | None:
    projection = unabsorbing.why_unsupported(dtype, tokens, geometry.value_dim, value_dim)
    return projection or mosaic.why_unsupported(dtype, geometry)


@recordable
def latent_attention(
    q: Float[Array, "B Q H W"],
    new_rows: Float[Array, "B Q+padding W"],
    cache: Float[Array, "pages 64 W"],
    page_table: Int[Array, "B P"],
    lengths: Int[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    value_up: Float[Array, "H value rank"],
    *,
    scale: float,
    backend: Backend = "auto",
) -> Float[Array, "B Q H value"]:
    """`verify_attention` of `absorb`'s results, times each head's `value_up`."""
    check = Arguments("latent_attention")
    q = check.array("q", q, "B Q H W", *FLOATS)
    batch, nodes, _, width = q.shape
    new_rows = check.array("new_rows", new_rows, f"B {nodes + -nodes % BAND} W", q.dtype)
    context = check_context(check, q.dtype, cache, page_table, lengths, visibility)
    value_up = check.array("value_up", value_up, "H value rank", q.dtype)
    _, value_dim, rank = value_up.shape
    geometry = Geometry.latent(width, rank, float(scale))
    unsupported = why_unsupported(q.dtype, batch * nodes, geometry, value_dim)
    with jax.enable_x64(False):
        context += (jnp.zeros((batch, nodes), jnp.int32),)
        if choose_backend("latent_attention", backend, unsupported=unsupported) == "mosaic":
            card = current_card()
            splits, plan = mosaic.attend_in_splits(
                q, new_rows, *context, geometry=geometry, card=card
            )
            out = unabsorb(splits, plan.spans, value_up, batch=batch, nodes=nodes)
        else:
            mixed = xla.attend(q, new_rows[:, :nodes], *context, geometry=geometry)
            out = einsum("bqhc,hdc->bqhd", mixed, value_up).astype(q.dtype)
        return varying_like(out, q, new_rows, *context, value_up)

"""Expanded attention in plain JAX. It holds all the scores at once, so it suits only tests."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Num

from pallas_kernels.exact import einsum
from pallas_kernels.fp8.rows import holds_fp8, unpack


@partial(jax.jit, static_argnames="scale")
def attend(
    q: Float[Array, "B 64 H plain+rotary"],
    cache: Num[Array, "pages 64 row"],
    pages: Int32[Array, "P"],
    length: Int32[Array, ""],
    starts: Int32[Array, "B"],
    key_up: Float[Array, "H rank plain"],
    value_up: Float[Array, "H value rank"],
    *,
    scale: float,
) -> Float[Array, "B 64 H value"]:
    _, rank, plain = key_up.shape
    entries = cache.at[pages].get(mode="clip").reshape(-1, cache.shape[-1])
    if holds_fp8(cache):
        entries = unpack(entries, rank, q.dtype)
    positions = jnp.arange(len(entries))
    live = positions < length
    latent, rotary = jnp.split(jnp.where(live[:, None], entries, 0), [rank], -1)
    keys = einsum("nc,hcd->nhd", latent, key_up).astype(q.dtype)
    values = einsum("nc,hdc->nhd", latent, value_up).astype(q.dtype)
    scores = einsum("bqhd,nhd->bqhn", q[..., :plain], keys)
    scores += einsum("bqhd,nd->bqhn", q[..., plain:], rotary)
    visible = live & (positions <= starts[:, None, None] + jnp.arange(q.shape[1])[:, None])
    weights = jax.nn.softmax(scores * scale, where=visible[:, :, None])
    return einsum("bqhn,nhd->bqhd", weights.astype(q.dtype), values).astype(q.dtype)

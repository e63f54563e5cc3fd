"""MLA's absorbed queries and cache entries, in plain JAX."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.geometry import BAND
from pallas_kernels.exact import einsum, rms_norm


class Absorbed(NamedTuple):
    q: Float[Array, "B Q H W"]
    entries: Float[Array, "B Q W"]
    new_rows: Float[Array, "B Q+padding W"]  # the last entry repeats, up to a multiple of 8


@partial(jax.jit, static_argnames=("eps", "interleaved"))
def absorb(
    q: Float[Array, "B Q H plain+rotary"],
    compressed: Float[Array, "B Q width"],
    gain: Float[Array, "rank"],
    key_up: Float[Array, "H rank plain"],
    turns: Float32[Array, "B Q rotary"],
    *,
    eps: float,
    interleaved: bool,
) -> Absorbed:
    _, rank, plain = key_up.shape
    cos, sin = jnp.split(turns[:, :, None], 2, -1)

    def rotate(x: Float[Array, "B Q _ rotary"]) -> Float[Array, "B Q _ rotary"]:
        first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    absorbed = einsum("bqhd,hcd->bqhc", q[..., :plain], key_up)
    queries = jnp.concatenate([absorbed, rotate(q[..., plain:])], -1).astype(q.dtype)
    latent, key = jnp.split(compressed[..., -queries.shape[-1] :], [rank], -1)
    key = rotate(key[:, :, None])[:, :, 0].astype(q.dtype)
    entries = jnp.concatenate([rms_norm(latent, gain, eps), key], -1)
    padding = ((0, 0), (0, -q.shape[1] % BAND), (0, 0))
    return Absorbed(queries, entries, jnp.pad(entries, padding, "edge"))

"""MLA's absorbed queries and cache entries, in plain JAX."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.geometry import BAND
from pallas_kernels.exact import rms_norm, rotate
from pallas_kernels.fp8.rows import round_entries
from pallas_kernels.matmul import contract


class Absorbed(NamedTuple):
    q: Float[Array, "B Q H W"]
    entries: Float[Array, "B Q W"]
    new_rows: Float[Array, "B Q+padding W"]  # the last entry repeats, up to a multiple of 8

    @classmethod
    def of(cls, q: Float[Array, "B Q H W"], entries: Float[Array, "B Q W"]) -> "Absorbed":
        return cls(q, entries, jnp.pad(entries, ((0, 0), (0, -q.shape[1] % BAND), (0, 0)), "edge"))


@partial(jax.jit, static_argnames=("eps", "interleaved", "fp8"))
def absorb(
    q: Float[Array, "B Q H plain+rotary"],
    compressed: Float[Array, "B Q width"],
    gain: Float[Array, "rank"],
    key_up: Float[Array, "H rank plain"],
    turns: Float32[Array, "B Q rotary"],
    *,
    eps: float,
    interleaved: bool,
    fp8: bool,
) -> Absorbed:
    _, rank, plain = key_up.shape
    turn = partial(rotate, turns=turns, interleaved=interleaved)
    # With the heads first, this is one batched product that cuBLAS writes without a transpose.
    absorbed = contract("bqhd,hcd->hbqc", q[..., :plain], key_up)
    queries = jnp.concatenate([jnp.moveaxis(absorbed, 0, 2), turn(q[..., plain:])], -1)
    latent, key = jnp.split(compressed[..., -queries.shape[-1] :], [rank], -1)
    entries = jnp.concatenate([rms_norm(latent, gain, eps), turn(key[:, :, None])[:, :, 0]], -1)
    if fp8:
        entries = round_entries(entries, rank)
    return Absorbed.of(queries, entries)

"""Attention among all the patches of one image. Its scores are never held whole."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.runtime import Runtime
from pallas_kernels import backends
from pallas_kernels.matmul import contract

QUERY_BLOCK = 128  # the queries that XLA's form scores at once
_AMPERE = 8  # the first generation that has cuDNN's fused attention

Heads = Float[Array, "patches heads head_dim"]
PatchBackend = Literal["cudnn", "xla"]


def patch_attention_backend(runtime: Runtime, head_dim: int) -> PatchBackend:
    suits_cudnn = runtime.dtype == "bfloat16" and head_dim % 8 == 0 and head_dim <= 128
    has_cudnn = (backends.gpu_generation() or 0) >= _AMPERE
    return "cudnn" if suits_cudnn and has_cudnn and runtime.kernel_backend != "xla" else "xla"


def patch_attention(
    q: Heads, k: Heads, v: Heads, length: Int32[Array, ""], backend: PatchBackend
) -> Heads:
    """Patches past `length` are padding: none is seen, and each gives zeros."""
    live = jnp.arange(len(q), dtype=jnp.int32) < length
    if backend == "cudnn":
        [out] = jax.nn.dot_product_attention(
            q[None],
            k[None],
            v[None],
            query_seq_lengths=length[None],
            key_value_seq_lengths=length[None],
            implementation="cudnn",
        )
    else:

        def attend(queries: Heads) -> Heads:
            scores = contract("qhd,khd->hqk", queries, k, jnp.float32) * q.shape[-1] ** -0.5
            weights = jax.nn.softmax(jnp.where(live, scores, -jnp.inf))
            return contract("hqk,khd->qhd", weights.astype(v.dtype), v)

        blocks = q.reshape(-1, math.gcd(len(q), QUERY_BLOCK), *q.shape[1:])
        out = lax.map(attend, blocks).reshape(q.shape)
    # cuDNN need not write the padding's rows, and a NaN there would reach the next block's sums.
    return jnp.where(live[:, None, None], out, 0)

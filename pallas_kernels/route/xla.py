"""A router's choice in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.experts.packing import NO_EXPERT

LEAST_SUM = 1e-20


@partial(jax.jit, static_argnums=(3, 4, 5))
def route(
    logits: Float32[Array, "T experts"],
    bias: Float32[Array, "#T experts"],
    live: Bool[Array, "T"],
    topk: int,
    normalize: bool,
    scaling: float,
) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
    scores = jax.nn.sigmoid(logits)
    expert_ids = lax.top_k(scores + bias, topk)[1]
    weights = jnp.take_along_axis(scores, expert_ids, -1)
    if normalize:
        weights /= weights.sum(-1, keepdims=True) + LEAST_SUM
    return jnp.where(live[:, None], expert_ids, NO_EXPERT), weights * scaling

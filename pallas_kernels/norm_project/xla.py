"""A residual addition, RMSNorm and the products that follow, in plain JAX."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.exact import einsum, rms_norm


class Projected(NamedTuple):
    """What was not asked for is None."""

    stream: Any  # [T, width]: x plus the update
    normed: Any  # [T, inputs], for the routed experts; only with both matrices
    product: Any  # [T, outputs], of `weight`
    activations: Any  # [T, ffn], of `gate_up`


@partial(jax.jit, static_argnames=("eps", "out_dtype"))
def norm_project(
    x: Float[Array, "T width"],
    update: Float[Array, "T width"] | None,
    gain: Float[Array, "inputs"],
    weight: Float[Array, "outputs inputs"] | None,
    gate_up: Float[Array, "2*ffn inputs"] | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
) -> Projected:
    stream = x if update is None else x + update
    normed = rms_norm(stream[:, : len(gain)], gain, eps)
    product = (
        None
        if weight is None
        else einsum("ti,oi->to", normed, weight, preferred_element_type=out_dtype)
    )
    if gate_up is None:
        return Projected(stream, None, product, None)
    gate, up = jnp.split(einsum("ti,oi->to", normed, gate_up), 2, -1)
    activations = (jax.nn.silu(gate) * up).astype(x.dtype)
    return Projected(stream, None if weight is None else normed, product, activations)

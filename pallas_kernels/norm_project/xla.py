"""A residual addition, RMSNorm and the products that follow, in plain JAX."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.exact import rms_norm
from pallas_kernels.matmul import RowBlocks, matmul_blocks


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
    weight: RowBlocks,
    gate_up: RowBlocks,
    *,
    eps: float,
    out_dtype: DTypeLike,
) -> Projected:
    stream = x if update is None else x + update
    normed = rms_norm(stream[:, : len(gain)], gain, eps)
    product = activations = None
    if weight:
        product = matmul_blocks(normed.astype(weight[0].dtype), weight, out_dtype)
    if gate_up:
        gate, up = jnp.split(matmul_blocks(normed, gate_up), 2, -1)
        activations = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)
    return Projected(stream, normed if weight and gate_up else None, product, activations)

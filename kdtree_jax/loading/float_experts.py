"""Quantises a trainer's float experts for a model whose experts are INT4.

The result equals compressed-tensors' with its min-max observer, bit for bit.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.parameter import named_parameters
from pallas_kernels.experts.packing import GROUP, Packed, pack

_HALF_THE_RANGE = 7.5  # of the levels, from -8 to 7


def has_int4_experts(model: Any) -> bool:
    return any(weight.role == "int4_words" for weight in named_parameters(model).values())


def with_float_experts(model: Any) -> Any:
    """The same model as it is declared for a checkpoint without quantisation."""
    config = model.config
    return replace(config, moe=replace(config.moe, packed=False)).build(model.runtime)


def packed_names(float_name: str) -> tuple[str, str]:
    """The two weights that stand for a float one."""
    return f"{float_name}_packed", f"{float_name}_scale"


def quantize(matrix: Float[Array, "rows columns"]) -> Packed:
    """The scales have the matrix's dtype, and each quotient is rounded to that dtype too.

    These are three programs, because inside one XLA may skip such a rounding. For the same reason
    the divisor is an argument: XLA would multiply by a constant's inverse.
    """
    scales = _scales(matrix, _HALF_THE_RANGE)
    return Packed(_words(_quotients(matrix, scales)), scales)


@jax.jit
def _scales(matrix: Float[Array, "rows columns"], divisor: float) -> Float[Array, "rows groups"]:
    scales = jnp.abs(matrix.reshape(len(matrix), -1, GROUP)).max(-1) / divisor
    return jnp.where(scales == 0, jnp.finfo(matrix.dtype).eps, scales)


@jax.jit
def _quotients(
    matrix: Float[Array, "rows columns"], scales: Float[Array, "rows groups"]
) -> Float[Array, "rows columns"]:
    return matrix / jnp.repeat(scales, GROUP, 1)


@jax.jit
def _words(quotients: Float[Array, "rows columns"]) -> Int32[Array, "rows columns/8"]:
    return pack(quotients)

"""Quantises a trainer's float experts for a model whose experts are INT4.

The result equals compressed-tensors' with its min-max observer, bit for bit.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kdtree_jax.layers.parameter import named_parameters
from pallas_kernels.experts.packing import GROUP, Packed, pack

_HALF_THE_RANGE = 7.5  # of the levels, from -8 to 7
_pack = jax.jit(pack)

PerGroup = Float[Array, "rows groups"]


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

    Within one program, XLA would skip such a rounding, and would multiply by the inverse of a
    divisor that repeats. So each division gets two whole arrays from the program before it.
    """
    scales, repeated = _scales(_divide(*_largest_and_divisor(matrix)))
    return Packed(_pack(_divide(matrix, repeated)), scales)


def _divide(dividend: Float[Array, "*shape"], divisor: Float[Array, "*shape"]) -> Array:
    """A GPU's float32 division can be one bit off, and its float64 division cannot."""
    with jax.enable_x64(True):
        quotient = dividend.astype(jnp.float64) / divisor.astype(jnp.float64)
        return quotient.astype(dividend.dtype)


@jax.jit
def _largest_and_divisor(matrix: Float[Array, "rows columns"]) -> tuple[PerGroup, PerGroup]:
    largest = jnp.abs(matrix.reshape(len(matrix), -1, GROUP)).max(-1)
    return largest, jnp.full_like(largest, _HALF_THE_RANGE)


@jax.jit
def _scales(scales: PerGroup) -> tuple[PerGroup, Float[Array, "rows columns"]]:
    scales = jnp.where(scales == 0, jnp.finfo(scales.dtype).eps, scales)
    return scales, jnp.repeat(scales, GROUP, 1)

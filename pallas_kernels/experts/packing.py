"""Symmetric group-32 INT4, in compressed-tensors' packing.

Column 8j + k of a row is bits 4k to 4k + 3 of its word j, stored as the value plus 8.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

GROUP = 32
PER_WORD = 8
NO_EXPERT = -1
_OFFSET = 8
_SHIFTS = np.arange(0, 32, 4, dtype=np.int32)


class Packed(NamedTuple):
    words: Int32[Array, "*rows columns/8"]
    scales: Float[Array, "*rows columns/32"]


def dequantize(
    words: Int32[Array, "*rows columns/8"],
    scales: Float[Array, "*rows columns/32"],
    dtype: DTypeLike,
) -> Float[Array, "*rows columns"]:
    levels = ((words[..., None] >> _SHIFTS) & 15) - _OFFSET
    groups = levels.reshape(*scales.shape, GROUP) * scales.astype(jnp.float32)[..., None]
    return groups.reshape(*words.shape[:-1], -1).astype(dtype)


def quantize(matrix: Float32[Array, "*rows columns"]) -> Packed:
    """The scales are bfloat16, and put each group's largest magnitude at level 7."""
    groups = matrix.reshape(*matrix.shape[:-1], -1, GROUP)
    scales = jnp.maximum(jnp.abs(groups).max(-1) / 7, 1e-12).astype(jnp.bfloat16)
    return Packed(pack((groups / scales[..., None]).reshape(matrix.shape)), scales)


def pack(values: Float[Array, "*rows columns"]) -> Int32[Array, "*rows columns/8"]:
    """Rounds each to the nearest level."""
    levels = jnp.clip(jnp.round(values), -8, 7).astype(jnp.int32)
    nibbles = (levels + _OFFSET).reshape(*values.shape[:-1], -1, PER_WORD)
    return (nibbles << _SHIFTS).sum(-1, dtype=jnp.int32)

"""Ranks floats as integers, whose maximum a warp finds in one instruction."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

SPENT = np.iinfo(np.int32).min  # below the key of -inf


def keys_of(values: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    return _flip_negatives(lax.bitcast_convert_type(values, jnp.int32))


def bits_of(keys: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """The float32 values behind `keys`. A kernel cannot reinterpret a scalar, so XLA does."""
    return _flip_negatives(keys)


def first(condition: Bool[Array, "N"], indices: Int32[Array, "N"]) -> Int32[Array, ""]:
    """Mosaic has that one-step reduction for the maximum, but not for the minimum."""
    return -jnp.max(jnp.where(condition, -indices, SPENT))


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & ~SPENT)

"""`rows.round_entries` in a kernel where each warp holds one token's whole latent."""

from functools import reduce

import jax.numpy as jnp
from jax import lax

from pallas_kernels import lanes
from pallas_kernels.fp8 import rows
from pallas_kernels.lanes import Real, Word

_LEAST_NORMAL_CODE = 2.0**-6
_EXPONENT_MASK = 0x7F800000
# In a float32 sum with so many times a value's power of two, 3 bits of its mantissa survive.
_ROUNDER = 1.5 * 2**20


class Rounding:
    def __init__(self, latent: list[Word]) -> None:
        """`latent` is this thread's share."""
        values = [value for word in latent for value in lanes.unpack(word)]
        largest = reduce(jnp.maximum, [jnp.maximum(value, -value) for value in values])
        for distance in 1, 2, 4, 8, 16:
            largest = jnp.maximum(largest, lanes.exchange(largest, distance))
        self.exponent = rows.scale_exponent(largest)
        self.scale = rows.power_of_two(self.exponent)

    def latent(self, word: Word) -> Word:
        return lanes.pack(*map(self._round, lanes.unpack(word)))

    def rotary(self, word: Word, column: Word) -> Word:
        """`column` is that of the word's first value in the rotary key."""
        word = lanes.pack(*(_clip(value, rows.LARGEST_ROTARY) for value in lanes.unpack(word)))
        bits = (self.exponent - rows.LEAST_EXPONENT) >> jnp.minimum(column, rows.EXPONENT_BITS)
        marked = word & ~0x10001 | bits & 1 | (bits & 2) << 15
        return jnp.where(column < rows.EXPONENT_BITS, marked, word)

    def _round(self, value: Real) -> Real:
        value = _clip(value, self.scale * rows.LARGEST_CODE)
        bits = lax.bitcast_convert_type(value, jnp.int32) & _EXPONENT_MASK
        power = lax.bitcast_convert_type(bits, jnp.float32)
        rounder = jnp.maximum(power, self.scale * _LEAST_NORMAL_CODE) * _ROUNDER
        return value + rounder - rounder


def _clip(value: Real, limit: Real | float) -> Real:
    return jnp.maximum(jnp.minimum(value, limit), -limit)

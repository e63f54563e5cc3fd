"""Attention's result for a part of the keys, as one array that one collective can move.

A query's row has its outputs, and then a tail that starts with its float32 log-sum. The row is
integers as wide as an output, so that the bits arrive unchanged.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

TAIL = 8  # columns after the outputs; so many keep each row aligned for the kernels' reads


class Part(NamedTuple):
    """A query that saw no key has zero outputs, and a finite log-sum that any real one dwarfs."""

    outputs: Float[Array, "*queries value_dim"]  # normalised over this part's keys
    log2_sums: Float32[Array, "*queries"]  # of those keys' weights

    def pack(self) -> Int[Array, "*queries value_dim+8"]:
        word = word_type(self.outputs.dtype)
        bits = self.log2_sums.view(jnp.int32)[..., None]
        # Shifts, since a bitcast that changes the width would be a launch of its own.
        pieces = [(bits >> shift).astype(word) for shift in _shifts(word)]
        padding = jnp.zeros((*self.log2_sums.shape, TAIL - len(pieces)), word)
        return jnp.concatenate([self.outputs.view(word), *pieces, padding], -1)

    @classmethod
    def unpack(cls, rows: Int[Array, "*queries value_dim+8"], dtype: DTypeLike) -> "Part":
        tail = rows[..., -TAIL:].view(f"u{rows.dtype}").astype(jnp.uint32)
        pieces = [tail[..., column] << shift for column, shift in enumerate(_shifts(rows.dtype))]
        bits = reduce(jnp.bitwise_or, pieces)
        return cls(rows[..., :-TAIL].view(dtype), bits.view(jnp.float32))


def word_type(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(f"int{8 * jnp.dtype(dtype).itemsize}")


def _shifts(word: jnp.dtype) -> range:
    return range(0, 32, 8 * word.itemsize)

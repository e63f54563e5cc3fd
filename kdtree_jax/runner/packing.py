"""Packs a pytree of inputs into one array, since each array costs a transfer to the device."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

# XLA may hand a kernel a slice in place, and Mosaic needs it to start at a multiple of 256 bytes.
_ALIGNMENT = 64


def pack(inputs: Any) -> Int32[np.ndarray, "N"]:
    """`inputs` is a pytree of numpy arrays, each boolean or of 32 bits."""
    leaves = jax.tree.leaves(inputs)
    packed = np.zeros(sum(_aligned(leaf.size) for leaf in leaves), np.int32)
    start = 0
    for leaf in leaves:
        words = leaf if leaf.dtype == bool else leaf.view(np.int32)
        packed[start : start + leaf.size] = words.ravel()
        start += _aligned(leaf.size)
    return packed


def _aligned(words: int) -> int:
    return words + -words % _ALIGNMENT


class Packing(NamedTuple):
    """What a program must know to undo `pack`."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, inputs: Any) -> "Packing":
        leaves, structure = jax.tree.flatten(inputs)
        return cls(structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))

    def unpack(self, packed: Int32[Array, "N"]) -> Any:
        arrays = []
        start = 0
        for leaf in self.leaves:
            words = packed[start : start + math.prod(leaf.shape)].reshape(leaf.shape)
            start += _aligned(words.size)
            is_boolean = leaf.dtype == bool
            arrays.append(words != 0 if is_boolean else lax.bitcast_convert_type(words, leaf.dtype))
        return jax.tree.unflatten(self.structure, arrays)

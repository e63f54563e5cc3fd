"""Sends a step's inputs to the device as one array, since each array costs a transfer."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32


def pack(inputs: Any) -> Int32[np.ndarray, "N"]:
    """`inputs` is a pytree of numpy arrays, each boolean or of 32 bits."""
    leaves = jax.tree.leaves(inputs)
    return np.concatenate([a if a.dtype == bool else a.view(np.int32) for a in leaves], axis=None)


class Packing(NamedTuple):
    """What a program must know to undo `pack`."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, inputs: Any) -> "Packing":
        leaves, structure = jax.tree.flatten(inputs)
        return cls(structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))

    def unpack(self, packed: Int32[Array, "N"]) -> Any:
        arrays, start = [], 0
        for leaf in self.leaves:
            words = packed[start : start + math.prod(leaf.shape)].reshape(leaf.shape)
            start += words.size
            is_boolean = leaf.dtype == bool
            arrays.append(words != 0 if is_boolean else lax.bitcast_convert_type(words, leaf.dtype))
        return jax.tree.unflatten(self.structure, arrays)

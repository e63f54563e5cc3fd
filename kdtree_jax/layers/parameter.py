"""Weight declarations. Initialisation, sharding, loading and the memory plan derive from these.

A model is constructed empty: each `Parameter` holds only a shape and a dtype until `with_values`
fills it. Names and [out, in] shapes are those of the Hugging Face checkpoints.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from kdtree_jax.sharding import Axes, is_split, partition_spec

Role = Literal["matrix", "embedding", "gain", "bias", "int4_words", "int4_scales", "token_offsets"]


class Parameter(nnx.Param):
    axes: Axes
    role: Role
    padding: int  # rows past the checkpoint's, added so that the shards are equal


def declare(
    shape: tuple[int, ...], dtype: DTypeLike, axes: Axes, role: Role = "matrix", padding: int = 0
) -> Parameter:
    struct = jax.ShapeDtypeStruct((shape[0] + padding, *shape[1:]), jnp.dtype(dtype))
    return Parameter(struct, axes=axes, role=role, padding=padding)


def stored_shape(weight: Parameter) -> tuple[int, ...]:
    """Its shape in a checkpoint."""
    return (weight.shape[0] - weight.padding, *weight.shape[1:])


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_parameters(model: Any) -> dict[str, Parameter]:
    leaves = jax.tree.leaves_with_path(model, is_leaf=_is_weight)
    return {name_of(path): weight for path, weight in leaves}


def with_values[M](model: M, values: Mapping[str, Any]) -> M:
    return _map_weights(lambda name, weight: weight.replace(values[name]), model)


def partition_specs(model: Any) -> Any:
    return _map_weights(lambda _, weight: partition_spec(weight.axes), model)


def sharding_of(weight: Parameter, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(weight.axes))


def bytes_per_device(model: Any, shards: int) -> int:
    return sum(
        math.prod(weight.shape) * weight.dtype.itemsize // (shards if is_split(weight.axes) else 1)
        for weight in named_parameters(model).values()
    )


def _map_weights[M](function: Callable[[str, Parameter], Any], model: M) -> M:
    return jax.tree.map_with_path(
        lambda path, weight: function(name_of(path), weight), model, is_leaf=_is_weight
    )


def _is_weight(node: Any) -> bool:
    return isinstance(node, Parameter)

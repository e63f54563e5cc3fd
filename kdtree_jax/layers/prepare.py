"""From the checkpoint's layout of the weights to the one that runs fastest on a GPU.

Checkpoints never hold that layout, because it depends on the number of devices.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import Linear
from kdtree_jax.layers.parameter import Parameter, name_of, named_parameters, with_values
from kdtree_jax.layers.runtime import per_shard
from kdtree_jax.sharding import Axes, partition_spec


def prepare_weights[M](model: M, mesh: Mesh, *, donate: bool = False) -> M:
    """A copy of `model`, with the result of `prepared` for each module that has that method.

    With `donate`, a module's old arrays are freed as soon as the new ones exist, so that the device
    never holds two whole models. As in `jax.jit`, `model` cannot be used afterwards.
    """

    def prepare(node: Any) -> Any:
        if not _can_prepare(node):
            return node
        prepared = node.prepared(mesh)
        if donate:
            kept = {id(array) for array in jax.block_until_ready(jax.tree.leaves(prepared))}
            for array in jax.tree.leaves(node):
                if id(array) not in kept:
                    array.delete()
        return prepared

    return jax.tree.map(prepare, model, is_leaf=_can_prepare)


def fill_and_prepare[M](model: M, arrays: Iterable[tuple[str, Array]], mesh: Mesh) -> M:
    """Fills an empty model, and prepares each module as soon as all its arrays have come.

    The next module's arrays then reuse the memory that this frees. Preparing Kimi only after
    loading would leave 1.9 GB of holes, each too small for the cache or for a pass's buffers.
    """
    modules = preparable_modules(model)
    owners = {
        prefix + inner: prefix for prefix in modules for inner in named_parameters(modules[prefix])
    }
    values = {}
    for name, array in arrays:
        values[name] = array
        if (prefix := owners.get(name)) is None:
            continue
        own = {inner: values.get(prefix + inner) for inner in named_parameters(modules[prefix])}
        if all(value is not None for value in own.values()):
            modules[prefix] = prepare_weights(with_values(modules[prefix], own), mesh, donate=True)
    return jax.tree.map_with_path(
        lambda path, node: modules[f"{name_of(path)}."] if _can_prepare(node) else node,
        with_values(model, values),
        is_leaf=_can_prepare,
    )


def preparable_modules(model: Any) -> dict[str, Any]:
    """By the prefix of their weights' names."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=_can_prepare)
    return {f"{name_of(path)}.": node for path, node in nodes if _can_prepare(node)}


def _can_prepare(node: Any) -> bool:
    return isinstance(node, nnx.Module) and hasattr(node, "prepared")


def parameter_of(array: Array, axes: Axes) -> Parameter:
    return Parameter(array, axes=axes, role="matrix")


class JoinedLinear(nnx.Module):
    """Projections of one input, as one matrix. The first is split over devices if any is."""

    def __init__(self, projections: Sequence[Linear], mesh: Mesh) -> None:
        parts = [projection.weight for projection in projections]
        specs = tuple(partition_spec(part.axes) for part in parts)
        joined = _join([part[...] for part in parts], specs, mesh)
        self.weight = parameter_of(joined, parts[0].axes)


@partial(jax.jit, static_argnums=(1, 2))
def _join(
    parts: list[Float[Array, "_ inputs"]], specs: tuple[PartitionSpec, ...], mesh: Mesh
) -> Float[Array, "outputs inputs"]:
    """Each device joins the slices that it holds."""
    return per_shard(lambda *ours: jnp.concatenate(ours), mesh, specs, specs[0])(*parts)

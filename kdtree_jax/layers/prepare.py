"""From the checkpoint's layout of the weights to the one that runs fastest on a GPU.

Checkpoints never hold that layout, because it depends on the number of devices.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import Linear, matmul
from kdtree_jax.layers.parameter import Parameter
from kdtree_jax.layers.runtime import per_shard
from kdtree_jax.sharding import Axes, is_split, partition_spec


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


def _can_prepare(node: Any) -> bool:
    return isinstance(node, nnx.Module) and hasattr(node, "prepared")


def parameter_of(array: Array, axes: Axes) -> Parameter:
    return Parameter(array, axes=axes, role="matrix")


class JoinedLinear(nnx.Module):
    """Projections of one input, as one product. The first is split over devices if any is."""

    def __init__(self, projections: Sequence[Linear], mesh: Mesh) -> None:
        parts = [projection.weight for projection in projections]
        widths = [part.shape[0] // (mesh.size if is_split(part.axes) else 1) for part in parts]
        specs = tuple(partition_spec(part.axes) for part in parts)
        joined = _join([part[...] for part in parts], specs, mesh)
        self.weight = parameter_of(joined, parts[0].axes)
        self.cuts = tuple(accumulate(widths[:-1]))

    def __call__(self, x: Float[Array, "... inputs"]) -> list[Float[Array, "... _"]]:
        return jnp.split(matmul(x, self.weight[...]), self.cuts, -1)


@partial(jax.jit, static_argnums=(1, 2))
def _join(
    parts: list[Float[Array, "_ inputs"]], specs: tuple[PartitionSpec, ...], mesh: Mesh
) -> Float[Array, "outputs inputs"]:
    """Each device joins the slices that it holds."""
    return per_shard(lambda *ours: jnp.concatenate(ours), mesh, specs, specs[0])(*parts)

"""Joins the projections that read one input, so that a layer launches fewer and larger kernels."""

from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import Linear, SwiGLU
from kdtree_jax.layers.parameter import with_values
from kdtree_jax.layers.runtime import per_shard
from kdtree_jax.sharding import is_split, partition_spec


class Fusable(nnx.Module):
    """Its projections are declared and stored apart, as the joint order depends on the shards."""

    sharing_input: tuple[str, ...]  # its Linear attributes; the first is split if any is

    def project(self, x: Float[Array, "... inputs"]) -> list[Float[Array, "... _"]]:
        if not hasattr(self, "fused"):
            return [getattr(self, name)(x) for name in self.sharing_input]
        return jnp.split(self.fused(x), self.cuts, -1)

    def rearrange(self, mesh: Mesh) -> None:
        parts = [vars(self)[name].weight for name in self.sharing_input]
        widths = [part.shape[0] // (mesh.size if is_split(part.axes) else 1) for part in parts]
        specs = tuple(partition_spec(part.axes) for part in parts)
        joined = _join([part[...] for part in parts], specs, mesh).block_until_ready()
        empty = Linear(joined.shape[1], joined.shape[0], joined.dtype.name, parts[0].axes)
        self.fused: Linear = with_values(empty, {"weight": joined})
        self.cuts: tuple[int, ...] = tuple(accumulate(widths[:-1]))
        for name in self.sharing_input:
            delattr(self, name)


class FeedForward(SwiGLU, Fusable):
    sharing_input = ("gate_proj", "up_proj")

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        gate, up = self.project(x)
        return self.down_proj(jax.nn.silu(gate) * up)


def rearrange_weights(model: Any, mesh: Mesh) -> None:
    """From the checkpoint's layout to the one that runs fastest.

    Works in place and a block at a time, so that the device never holds two whole models.
    """
    for module in [module for _, module in nnx.iter_modules(model) if hasattr(module, "rearrange")]:
        module.rearrange(mesh)


@partial(jax.jit, static_argnums=(1, 2))
def _join(
    parts: list[Float[Array, "_ inputs"]], specs: tuple[PartitionSpec, ...], mesh: Mesh
) -> Float[Array, "outputs inputs"]:
    """Each device joins the slices that it holds."""
    return per_shard(lambda *ours: jnp.concatenate(ours), mesh, specs, specs[0])(*parts)

"""How a model runs, as opposed to what it computes: its shards, dtype and kernel back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int32, Shaped

from kdtree_jax.sharding import MESH_AXIS
from pallas_kernels.backends import Backend


@dataclass(frozen=True)
class Runtime:
    """With one shard the collectives vanish, so such a model runs without `per_shard` too."""

    dtype: str = "float32"
    shards: int = 1
    kernel_backend: Backend = "auto"
    context_parallel: bool = False
    fp8_cache: bool = False  # of an MLA target; a drafter's cache keeps `dtype`

    @property
    def splits_cache(self) -> bool:
        """Whether each page of the target's cache is on one device alone."""
        return self.context_parallel and self.shards > 1

    @property
    def kv_cache_dtype(self) -> str:
        """As the option names it."""
        return "fp8" if self.fp8_cache else "auto"

    def shard_index(self) -> Int32[Array, ""]:
        return lax.axis_index(MESH_AXIS) if self.shards > 1 else jnp.int32(0)

    def all_reduce(self, partial: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        return lax.psum(partial, MESH_AXIS) if self.shards > 1 else partial

    def all_gather(self, local: Shaped[Array, "*shape"]) -> Shaped[Array, "shards *shape"]:
        return lax.all_gather(local, MESH_AXIS) if self.shards > 1 else local[None]

    def all_to_all(self, parts: Shaped[Array, "shards *shape"]) -> Shaped[Array, "shards *shape"]:
        """Sends part i to shard i, and returns the part that each shard sent here."""
        return lax.all_to_all(parts, MESH_AXIS, 0, 0) if self.shards > 1 else parts


def per_shard[F: Callable[..., Any]](function: F, mesh: Mesh, in_specs: Any, out_specs: Any) -> F:
    """Runs `function` on each device's shard. XLA cannot partition a Mosaic kernel by itself."""
    if mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )

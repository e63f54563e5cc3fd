"""The target and its drafter as one pytree."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from kdtree_jax.drafters.protocol import Drafter
from kdtree_jax.layers.cache import Cache, CacheLayout
from kdtree_jax.layers.parameter import partition_specs
from kdtree_jax.layers.runtime import per_shard
from kdtree_jax.sharding import REPLICATED, is_gpu
from kdtree_jax.targets.protocol import Target
from pallas_kernels.accept import accept_tree_backend
from pallas_kernels.tree_build import build_tree_backend

_NO_CACHE = CacheLayout(layers=0, width=0, dtype="float32")


class Caches(NamedTuple):
    """Both models' pages. One page table serves both."""

    target: Cache
    drafter: Cache


def cache_layouts(target: Target, drafter: Drafter | None) -> tuple[CacheLayout, CacheLayout]:
    return target.cache_layout(), _NO_CACHE if drafter is None else drafter.cache_layout()


def kernel_backends(target: Target, drafter: Drafter | None) -> dict[str, str]:
    """The back end of each op in a round. Raises if a named back end cannot run one."""
    requested = target.runtime.kernel_backend
    return {
        "build_tree": build_tree_backend(requested),
        **target.kernel_backends(),
        "accept_tree": accept_tree_backend(requested),
        **({} if drafter is None else drafter.kernel_backends()),
    }


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """What `load` returns. Its leaves are the arrays; its configuration is static."""

    target: Target
    drafter: Drafter | None
    mesh: Mesh = field(metadata={"static": True})
    stop_token_ids: tuple[int, ...] = field(metadata={"static": True})

    @property
    def tap_ids(self) -> tuple[int, ...]:
        return () if self.drafter is None else self.drafter.tap_ids

    @property
    def on_gpu(self) -> bool:
        return is_gpu(self.mesh)

    def without_drafter(self) -> "Weights":
        return replace(self, drafter=None)

    def allocate_caches(self, pages: int) -> Caches:
        layouts = cache_layouts(self.target, self.drafter)
        return Caches(*(layout.allocate(pages, self.mesh) for layout in layouts))

    def run_sharded[In, Out](
        self,
        step: Callable[["Weights", Caches, In], tuple[Caches, Out]],
        caches: Caches,
        inputs: In,
        *,
        in_specs: Any = REPLICATED,
        out_specs: Any = REPLICATED,
    ) -> tuple[Caches, Out]:
        """Calls `step` on every shard. The specs are of its other inputs and outputs."""
        specs: list[Any] = [layout.spec for layout in cache_layouts(self.target, self.drafter)]
        arguments = partition_specs(self), Caches(*specs), in_specs
        sharded = per_shard(step, self.mesh, arguments, (Caches(*specs), out_specs))
        return sharded(self, caches, inputs)

    def read_sharded[In, Out](
        self,
        step: Callable[["Weights", Caches, In], Out],
        caches: Caches,
        inputs: In,
        *,
        out_specs: Any = REPLICATED,
    ) -> Out:
        """As `run_sharded`, for a step that leaves the caches as they are."""

        def with_no_caches(weights: Weights, caches: Caches, inputs: In) -> tuple[Caches, Out]:
            return Caches((), ()), step(weights, caches, inputs)

        return self.run_sharded(with_no_caches, caches, inputs, out_specs=out_specs)[1]

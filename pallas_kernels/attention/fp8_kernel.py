"""The attention kernel over an FP8 cache.

The mixer widens each cached tile to bfloat16 in place, before the scorer needs it. A warpgroup
of its own could do that meanwhile, but the other two leave it no registers.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import kernel
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.attention.plan import Task, read_task
from pallas_kernels.attention.products import Products
from pallas_kernels.fp8 import tiles


def scratch_types(geometry: Geometry, products: Products, rows: int) -> list[Any]:
    values, *others = kernel.scratch_types(geometry, products, rows)
    return [tiles.stages_type(values), *others, tiles.landed_type(values)]


def attention_kernel(geometry: Geometry, products: Products, *arguments: Any) -> None:
    refs = kernel.Refs(*arguments[:-1])
    task = read_task(refs.tasks, lax.axis_index("block"))

    @pl.when(task.tiles > 0)
    def _work() -> None:
        block = _Block(geometry, products, refs, task, landed=arguments[-1])
        lax.cond(lax.axis_index("warpgroup") == 0, block.score, block.mix)


class _Block(kernel.Block):
    def __init__(
        self, geometry: Geometry, products: Products, refs: kernel.Refs, task: Task, landed: Any
    ) -> None:
        self.views = tiles.Stages(*refs.tiles)
        super().__init__(geometry, products, refs._replace(tiles=self.views.values), task)
        self.landed = landed

    def prepare(self, step: Array | int, ahead: int = 0) -> None:
        """New rows come as bfloat16, so their copy makes them ready by itself."""
        step = jnp.int32(step + ahead)
        slot = lax.rem(step, self.stages)

        @pl.when((step < self.steps) & (self.first_tile + step < self.cached_tiles))
        def _cached() -> None:
            plgpu.barrier_wait(self.landed.at[slot])
            tiles.widen(self.views, slot, self.geometry.value_dim)
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.refs.tile_ready.at[slot])

    def copy_cached(self, rows: tuple[Array, Any], span: Any, slot: Array) -> None:
        tiles.start_rows(self.views, slot, self.refs.cache.at[rows], self.landed)

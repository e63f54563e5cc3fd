"""The attention kernel over an FP8 cache.

The mixer widens each cached tile to bfloat16 in place, before the scorer needs it. A warpgroup
of its own could do that meanwhile, but the other two leave it no registers.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention import kernel
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.attention.plan import Task, read_task
from pallas_kernels.attention.products import Products, Sums, zeros
from pallas_kernels.fp8 import tiles

# More of the widening during the sums would keep the scorer waiting for their end.
_DURING_SUMS, _AFTER_SUMS = tiles.Part(0, 0.5), tiles.Part(0.5, 1)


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

    def mix(self) -> None:
        """As for any cache, but step i also widens tile i + 2."""
        refs, columns = self.refs, self.mixers_columns
        has_landed_early = self.stages > 2  # or that tile takes the stage that step i frees

        def mix(step: Array, sums: Sums) -> Sums:
            slot = lax.rem(step, self.stages)
            widen = partial(self._widen, step + 2)
            plgpu.barrier_wait(refs.tile_ready.at[slot])
            self._clear_unused_rows(columns, step)
            plgpu.barrier_wait(refs.published)
            sums = kernel.scaled(sums, refs.decay)
            values = [refs.tiles.at[slot, :, pl.ds(c.start, len(c))] for c in columns]
            plgpu.barrier_wait(refs.scored)
            if has_landed_early:
                sums = self.products.add(sums, refs.weights, values, lambda: widen(_DURING_SUMS))
                plgpu.barrier_arrive(refs.mixed)
                widen(_AFTER_SUMS)  # the scorer needs this before anyone needs the next copy
                self._fetch(step + self.stages)
            else:
                sums = self.products.add(sums, refs.weights, values)
                plgpu.barrier_arrive(refs.mixed)
                self._fetch(step + self.stages)
                widen()
            return sums

        self._fetch(jnp.int32(0), self.first_page)
        for step in range(1, self.stages - 1):
            self._fetch(jnp.int32(step))
        self._widen(jnp.int32(0))
        plgpu.barrier_wait(refs.scored)  # the queries have left the last stage
        plgpu.barrier_arrive(refs.mixed)
        self._fetch(jnp.int32(self.stages - 1))
        self._widen(jnp.int32(1))
        sums = lax.fori_loop(0, self.steps, mix, [zeros(len(c)) for c in columns])
        self._store(columns, sums)

    def _widen(self, step: Array, part: tiles.Part = tiles.WHOLE) -> None:
        """New rows come as bfloat16, so their copy makes them ready by itself."""
        slot = lax.rem(step, self.stages)

        @pl.when((step < self.steps) & (self.first_tile + step < self.cached_tiles))
        def _cached() -> None:
            if part.start == 0:
                plgpu.barrier_wait(self.landed.at[slot])
            tiles.widen(self.views, slot, self.geometry.value_dim, part)
            if part.stop == 1:
                plgpu.commit_smem()
                plgpu.barrier_arrive(self.refs.tile_ready.at[slot])

    def copy_cached(self, rows: tuple[Array, Any], span: Any, slot: Array) -> None:
        tiles.start_rows(self.views, slot, self.refs.cache.at[rows], self.landed)

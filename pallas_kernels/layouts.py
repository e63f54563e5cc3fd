"""How several Mosaic GPU kernels lay their work out over blocks and registers."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

LANES, WARPS = 32, 4
THREADS = LANES * WARPS


def one_warp(neighbours: int = 1) -> Any:
    """A vector that each of a block's warps holds whole, so a reduction never leaves its warp.

    The warps repeat the same work and store equal values in the same order, so it does not
    matter which of them stores last. A lane holds runs of `neighbours` elements.
    """
    return plgpu.Layout.TILED(
        plgpu.Tiling(((LANES * neighbours,), (neighbours,))),
        warp_dims=(plgpu.Replicated(WARPS),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def overlapping(index: Array, size: int, count: int) -> Array:
    """Where a group of `size` starts. The last overlaps the one before, if it must to be full.

    Both then write the same results, so no kernel needs a mask.
    """
    return jnp.minimum(index * size, count - size)

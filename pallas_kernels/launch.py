"""Launches a Mosaic GPU kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def gpu_kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, whose body keeps the present x64 setting.

    Each op sets x64 for itself, but `jax.vmap` traces the body again later, under the user's.
    """
    return plgpu.kernel(jax.enable_x64(jax.config.jax_enable_x64)(body), **options)

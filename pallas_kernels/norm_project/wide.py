"""For more tokens, the addition and the norm have a launch of their own before the products."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import THREADS
from pallas_kernels.norm_project.xla import Projected
from pallas_kernels.thin.tiles import PIECE
from pallas_kernels.wide.product import multiply
from pallas_kernels.wide.tiles import WideTiles


@partial(jax.jit, static_argnames=("eps", "out_dtype", "tiles"))
def norm_project(
    x: Float[Array, "T width"],
    update: Float[Array, "T width"] | None,
    gain: Float[Array, "inputs"],
    weight: Float[Array, "outputs inputs"] | None,
    gate_up: Float[Array, "2*ffn inputs"] | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
    tiles: WideTiles,
) -> Projected:
    stream, normed = _add_and_norm(x, update, gain, eps=eps)
    return Projected(
        x if update is None else stream,
        None if weight is None or gate_up is None else normed,
        *multiply(normed, weight, gate_up, out_dtype=out_dtype, tiles=tiles),
    )


@partial(jax.jit, static_argnames="eps")
def _add_and_norm(x: Array, update: Array | None, gain: Array, *, eps: float) -> list[Any]:
    rows = jax.ShapeDtypeStruct((len(x), len(gain)), x.dtype)
    return gpu_kernel(
        partial(_norm_kernel, eps),
        out_type=[None if update is None else rows, rows],
        grid=(len(x),),
        grid_names=("token",),
        kernel_name="add_and_norm",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        ),
    )(x, update, gain)


def _norm_kernel(eps: float, x: Any, update: Any, gain: Any, stream: Any, normed: Any) -> None:
    token = lax.axis_index("token")
    [width] = gain.shape
    layout = plgpu.Layout.WG_STRIDED((width,), math.gcd(width // THREADS, PIECE))
    load = partial(plgpu.load, layout=layout, optimized=False)
    gains = load(gain)
    row = load(x.at[token, :width])
    if update is not None:
        row += load(update.at[token])
        stream[token] = row
    real = row.astype(jnp.float32)
    factor = lax.rsqrt((real * real).sum() * (1 / width) + eps)
    normed[token] = (real * factor).astype(row.dtype) * gains

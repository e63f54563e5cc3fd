"""The start of either half of a layer: a residual addition, RMSNorm and the products after it."""

from collections.abc import Callable
from functools import partial

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.norm_project import mosaic, xla
from pallas_kernels.norm_project.xla import Projected
from pallas_kernels.recording import recordable
from pallas_kernels.thin.tiles import choose_tiles, why_unsupported
from pallas_kernels.varying import varying_like


@recordable
def norm_project(
    x: Float[Array, "T width"],
    gain: Float[Array, "inputs"],
    *,
    eps: float,
    update: Float[Array, "T width"] | None = None,
    weight: Float[Array, "outputs inputs"] | None = None,
    gate_up: Float[Array, "2*ffn inputs"] | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Projected:
    """Normalises `x + update`, and multiplies it by one or both of two matrices.

    Args:
        x: without an update it may be wider than `gain`, and its first columns are used.
        weight: gives `product`, of `out_dtype`, which is x's own or float32.
        gate_up: a SwiGLU's gate above its up. It gives `activations`.
    """
    check = Arguments("norm_project")
    x = check.array("x", x, "T width" if update is None else "T inputs", *FLOATS)
    inputs = (
        x,
        None if update is None else check.array("update", update, "T inputs", x.dtype),
        check.array("gain", gain, "inputs", x.dtype),
        None if weight is None else check.array("weight", weight, "outputs inputs", x.dtype),
        None if gate_up is None else check.array("gate_up", gate_up, "2*ffn inputs", x.dtype),
    )
    rows = [len(matrix) for matrix in (weight, gate_up) if matrix is not None]
    if not rows or x.shape[1] < len(gain):
        raise ValueError("norm_project: it needs weight or gate_up, and x as wide as gain")
    unsupported = why_unsupported(x.dtype, len(x), [*rows, x.shape[1]], [len(gain)])
    run: Callable[..., Projected] = xla.norm_project
    if choose_backend("norm_project", backend, unsupported=unsupported) == "mosaic":
        run = partial(
            mosaic.norm_project, tiles=choose_tiles(len(x), rows, len(gain), current_card())
        )
    with jax.enable_x64(False):
        out = run(*inputs, eps=float(eps), out_dtype=out_dtype or x.dtype)
        return varying_like(out, *jax.tree.leaves(inputs))

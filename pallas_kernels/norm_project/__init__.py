"""The start of either half of a layer: a residual addition, RMSNorm and the products after it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.matmul import RowBlocks
from pallas_kernels.norm_project import mosaic, wide, xla
from pallas_kernels.norm_project.xla import Projected
from pallas_kernels.recording import recordable
from pallas_kernels.thin.tiles import MAX_TOKENS, choose_tiles, why_unsupported
from pallas_kernels.varying import varying_like
from pallas_kernels.wide.tiles import choose_wide_tiles


@recordable
def norm_project(
    x: Float[Array, "T width"],
    gain: Float[Array, "inputs"],
    *,
    eps: float,
    update: Float[Array, "T width"] | None = None,
    weight: Float[Array, "outputs inputs"] | RowBlocks = (),
    gate_up: Float[Array, "2*ffn inputs"] | RowBlocks = (),
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Projected:
    """Normalises `x + update`, and multiplies it by one or both of two matrices.

    Args:
        x: without an update it may be wider than `gain`, and its first columns are used.
        weight: gives `product`, of `out_dtype`, which is x's own or float32.
        gate_up: a SwiGLU's gate above its up. It gives `activations`.

    Only the XLA twin takes a matrix in several blocks, or a float32 `weight` for a bfloat16 x.
    """
    check = Arguments("norm_project")
    x = check.array("x", x, "T width" if update is None else "T inputs", *FLOATS)
    if update is not None:
        update = check.array("update", update, "T inputs", x.dtype)
    gain = check.array("gain", gain, "inputs", x.dtype)
    matrices = (
        _blocks(check, "weight", weight, x.dtype, jnp.float32),
        _blocks(check, "gate_up", gate_up, x.dtype),
    )
    blocks = jax.tree.leaves(matrices)
    if not blocks or x.shape[1] < len(gain):
        raise ValueError("norm_project: it needs weight or gate_up, and x as wide as gain")
    rows = [len(block) for block in blocks]
    sizes = len(x), rows, len(gain), current_card()
    wide_tiles = choose_wide_tiles(*sizes)
    unsupported = why_unsupported(x.dtype, [*rows, x.shape[1]], [len(gain)])
    if wide_tiles is None and len(x) > MAX_TOKENS:
        unsupported = f"it has no kernel for {len(x)} tokens at these sizes"
    if max(map(len, matrices)) > 1 or any(block.dtype != x.dtype for block in blocks):
        unsupported = "it takes each matrix in one block, of x's dtype"
    whole = [matrix[0] if matrix else None for matrix in matrices]
    static: dict[str, Any] = {"eps": float(eps), "out_dtype": out_dtype or x.dtype}
    with jax.enable_x64(False):
        if choose_backend("norm_project", backend, unsupported=unsupported) == "xla":
            out = xla.norm_project(x, update, gain, *matrices, **static)
        elif wide_tiles is None:
            out = mosaic.norm_project(x, update, gain, *whole, **static, tiles=choose_tiles(*sizes))
        else:
            out = wide.norm_project(x, update, gain, *whole, **static, tiles=wide_tiles)
        return varying_like(out, *jax.tree.leaves((x, update, gain, blocks)))


def _blocks(check: Arguments, name: str, matrix: Any, *dtypes: DTypeLike) -> RowBlocks:
    return [
        check.array(name, block, f"{name}_rows_{index} inputs", *dtypes)
        for index, block in enumerate(jax.tree.leaves(matrix))
    ]

"""Launches the Mosaic GPU attention kernel: pads its inputs to tiles, and splits the context."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int8, Int32

from pallas_kernels.attention import kernel
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.attention.kernel import BAND, COLUMNS
from pallas_kernels.attention.merge import merge_splits
from pallas_kernels.attention.products import ROWS, Mma, Products, Wgmma
from pallas_kernels.backends import MULTIPROCESSORS

_MAX_SPLITS = 33
_MIN_PAGES_A_SPLIT = 2


def why_unsupported(dtype: DTypeLike, geometry: Geometry) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    fits = geometry.span <= kernel.MAX_SPAN and geometry.value_dim <= kernel.MAX_VALUE_DIM
    if not fits or geometry.value_dim % COLUMNS or geometry.key_dim % COLUMNS:
        return (
            f"keys of {geometry.key_dim} and values of {geometry.value_dim} do not fit its tiles "
            f"(multiples of {COLUMNS}, at most {kernel.MAX_SPAN} a head)"
        )
    return None


@partial(jax.jit, static_argnames=("geometry", "wgmma"))
def attend(
    q: Float[Array, "B Q H key_dim"],
    new_rows: Float[Array, "B Q W"],
    cache: Float[Array, "pages 64 W"],
    page_table: Int32[Array, "B P"],
    lengths: Int32[Array, "B"],
    visibility: Bool[Array, "B Q Q"],
    depths: Int32[Array, "B Q"],
    *,
    geometry: Geometry,
    wgmma: bool,
) -> Float[Array, "B Q H value_dim"]:
    products: Products = Wgmma() if wgmma else Mma()
    batch, nodes, heads, _ = q.shape
    kv_heads, group = geometry.kv_heads, heads // geometry.kv_heads
    # The query heads that share a key-value head become rows of one matrix, node by node.
    q_rows = q.reshape(batch, nodes, kv_heads, group, -1).swapaxes(1, 2)
    q_rows = _pad(q_rows.reshape(batch, kv_heads, nodes * group, -1), 2, ROWS)
    visibility = _pad(jnp.repeat(visibility, group, 1).astype(jnp.int8), 1, ROWS)
    visibility = _pad(visibility, 2, products.keys)
    row_tiles = q_rows.shape[2] // ROWS
    splits = _count_splits(batch * kv_heads * row_tiles, page_table.shape[1])
    per_row = (splits, *q_rows.shape[:-1])

    parts, log2_sums = plgpu.kernel(
        partial(kernel.attention_kernel, geometry, products),
        out_type=(
            jax.ShapeDtypeStruct((*per_row, geometry.value_dim), q.dtype),
            jax.ShapeDtypeStruct(per_row, jnp.float32),
        ),
        scratch_types=kernel.scratch_types(geometry, products),
        grid=(batch, kv_heads, splits, row_tiles),
        grid_names=("request", "kv_head", "split", "row_tile"),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(
        q_rows,
        _pad(new_rows, 1, products.keys if nodes > products.keys else BAND),
        cache,
        page_table,
        lengths,
        visibility,
        _reach(visibility, products.keys) if nodes > products.keys else lengths,
        lengths if geometry.window is None else _pad(jnp.repeat(depths, group, 1), 1, ROWS),
    )
    return merge_splits(parts, log2_sums, nodes=nodes, group=group)


def _count_splits(blocks: int, pages: int) -> int:
    """Cuts the context into enough parts to fill the GPU, if they are worth merging."""
    return max(1, min(MULTIPROCESSORS // blocks, pages // _MIN_PAGES_A_SPLIT, _MAX_SPLITS))


def _reach(visibility: Int8[Array, "B rows columns"], keys: int) -> Int32[Array, "B row_tiles"]:
    """The tiles of columns up to the last that a tile of rows sees. A causal mask halves them."""
    batch, rows, columns = visibility.shape
    seen = visibility.reshape(batch, rows // ROWS, ROWS, columns // keys, keys).any((2, 4))
    return (seen * jnp.arange(1, columns // keys + 1)).max(-1)


def _pad(array: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)

"""Launches the Mosaic GPU attention kernel: pads its inputs to tiles, and splits the context."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int8, Int32, Num

from pallas_kernels.attention import fp8_kernel, kernel
from pallas_kernels.attention.geometry import BAND, PAGE_SIZE, Geometry
from pallas_kernels.attention.merge import Splits, merge_splits
from pallas_kernels.attention.plan import Plan, count_blocks, make_plan
from pallas_kernels.attention.products import COLUMNS, ROWS, Mma, Products, Wgmma
from pallas_kernels.attention.sharing import MOST_REQUESTS, Sharing, find_sharing
from pallas_kernels.backends import Card
from pallas_kernels.fp8.rows import holds_fp8
from pallas_kernels.fp8.tiles import RANK_MULTIPLE
from pallas_kernels.launch import gpu_kernel


def why_unsupported(dtype: DTypeLike, geometry: Geometry, fp8: bool = False) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    fits = geometry.span <= kernel.MAX_SPAN and geometry.value_dim <= kernel.MAX_VALUE_DIM
    if not fits or geometry.value_dim % COLUMNS or geometry.key_dim % COLUMNS:
        return (
            f"keys of {geometry.key_dim} and values of {geometry.value_dim} do not fit its tiles "
            f"(multiples of {COLUMNS}, at most {kernel.MAX_SPAN} a head)"
        )
    if fp8 and geometry.value_dim % RANK_MULTIPLE:
        return f"an FP8 latent must be a multiple of {RANK_MULTIPLE}, not {geometry.value_dim}"
    return None


def attend(
    q: Float[Array, "B Q H key_dim"], *inputs: Array, geometry: Geometry, card: Card
) -> Float[Array, "B Q H value_dim"]:
    """Takes the arguments of `attend_in_splits`."""
    batch, nodes, heads, _ = q.shape
    splits, plan = attend_in_splits(q, *inputs, geometry=geometry, card=card)
    group = heads // geometry.kv_heads
    return merge_splits(
        splits, plan, batch=batch, nodes=nodes, kv_heads=geometry.kv_heads, group=group
    )


@partial(jax.jit, static_argnames=("geometry", "card"))
def attend_in_splits(
    q: Float[Array, "B Q H key_dim"],
    new_rows: Float[Array, "B N+padding W"],
    cache: Num[Array, "pages 64 row"],
    page_table: Int32[Array, "B P"],
    lengths: Int32[Array, "B"],
    visibility: Bool[Array, "B Q N"],
    depths: Int32[Array, "B Q"],
    *,
    geometry: Geometry,
    card: Card,
) -> tuple[Splits, Plan]:
    products: Products = Wgmma() if card.wgmma else Mma()
    batch, nodes, heads, _ = q.shape
    group = heads // geometry.kv_heads
    # The query heads that share a key-value head become rows of one matrix, node by node.
    q_rows = q.reshape(batch, nodes, geometry.kv_heads, group, -1).swapaxes(1, 2)
    q_rows = q_rows.reshape(batch, geometry.kv_heads, nodes * group, -1)
    q_rows = _pad(q_rows, 2, BAND)
    visibility = _pad(jnp.repeat(visibility, group, 1).astype(jnp.int8), 1, ROWS)
    visibility = _pad(visibility, 2, products.keys)
    seat_rows = q_rows.shape[2]
    plan, sharing = _plan(lengths, visibility, page_table, geometry, products.keys, card, seat_rows)
    blocks = len(plan.tasks)
    seated = None if sharing is None else sharing.seated
    if products.keys != ROWS:  # each thread reads its own queries, so they must be a whole tile
        if seated is not None:
            q_rows = q_rows.at[seated].get(mode="clip").reshape(batch, 1, -1, geometry.key_dim)
        q_rows = _pad(q_rows, 2, ROWS)

    body = fp8_kernel if holds_fp8(cache) else kernel
    outputs, log2_sums = gpu_kernel(
        partial(body.attention_kernel, geometry, products),
        out_type=(
            jax.ShapeDtypeStruct((blocks, ROWS, geometry.value_dim), q.dtype),
            jax.ShapeDtypeStruct((blocks, ROWS), jnp.float32),
        ),
        scratch_types=body.scratch_types(geometry, products, q_rows.shape[2]),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(
        q_rows,
        _pad(new_rows, 1, products.keys if new_rows.shape[1] > products.keys else BAND),
        cache,
        page_table,
        plan.tasks,
        seated,
        visibility,
        lengths if geometry.window is None else _pad(jnp.repeat(depths, group, 1), 1, ROWS),
    )
    return Splits(outputs, log2_sums), plan


def _plan(
    lengths: Int32[Array, "B"],
    visibility: Int8[Array, "B rows columns"],
    page_table: Int32[Array, "B P"],
    geometry: Geometry,
    keys: int,
    card: Card,
    seat_rows: int,
) -> tuple[Plan, Sharing | None]:
    multiprocessors = card.multiprocessors
    batch, rows, columns = visibility.shape
    capacity = page_table.shape[1] * PAGE_SIZE
    units = (batch, geometry.kv_heads, rows // ROWS)
    lengths = jnp.clip(lengths, 0, capacity)[:, None, None]
    first_tiles = jnp.zeros_like(lengths)
    if geometry.window is not None:
        first_tiles = jnp.maximum(lengths - geometry.window + 1, 0) // keys
    new_tiles = _reach(visibility, keys)[:, None] if columns > keys else 1
    tiles = (lengths + keys - 1) // keys + new_tiles - first_tiles
    blocks = count_blocks(math.prod(units), (capacity + columns) // keys, multiprocessors)
    first_tiles, tiles, lengths = [
        jnp.broadcast_to(array, units).reshape(-1) for array in (first_tiles, tiles, lengths)
    ]

    def page_of(unit: Array, tile: Array) -> Array:
        request = unit // math.prod(units[1:])
        return page_table.at[request, tile * keys // PAGE_SIZE].get(mode="clip")

    seats = ROWS // seat_rows
    whole_contexts = geometry.kv_heads == 1 and geometry.window is None
    sharing = None
    if whole_contexts and seats > 1 and 1 < batch <= MOST_REQUESTS and blocks > batch:
        sharing = find_sharing(page_table, lengths, seats=seats, keys=keys)
    plan = make_plan(
        first_tiles,
        tiles,
        lengths,
        page_of,
        blocks=blocks,
        multiprocessors=multiprocessors,
        sharing=sharing,
        seat_rows=seat_rows,
    )
    return plan, sharing


def _reach(visibility: Int8[Array, "B rows columns"], keys: int) -> Int32[Array, "B row_tiles"]:
    """The tiles of columns up to the last that a tile of rows sees. A causal mask halves them."""
    batch, rows, columns = visibility.shape
    seen = visibility.reshape(batch, rows // ROWS, ROWS, columns // keys, keys).any((2, 4))
    return (seen * jnp.arange(1, columns // keys + 1)).max(-1, initial=1)


def _pad(array: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)

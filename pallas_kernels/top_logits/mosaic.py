"""The largest logits in Mosaic GPU, by a tournament that sorts nothing.

A row is cut into leaves, and one pass finds each leaf's best. A warp then holds those in
registers, and K times takes the winner and reads that one leaf again for its runner-up.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import LANES, one_warp
from pallas_kernels.ranking import SPENT, bits_of, first, keys_of

_LOWEST = np.finfo(np.float32).min


@partial(jax.jit, static_argnums=1)
def top_logits(
    logits: Float32[Array, "rows V"], topk: int
) -> tuple[Float32[Array, "rows K"], Int32[Array, "rows K"], Float32[Array, "rows"]]:
    rows, columns = logits.shape
    leaf = max(LANES, 1 << columns.bit_length() // 2)
    count = pl.cdiv(columns, leaf * LANES) * LANES
    # Padding loses every tie with a real -inf, because its columns are higher.
    leaves = jnp.pad(logits, ((0, 0), (0, count * leaf - columns)), constant_values=-jnp.inf)
    leaves = leaves.reshape(rows, count, leaf)
    bests = leaves.max(-1)
    shifts = jnp.where(jnp.isfinite(bests), bests, _LOWEST)
    sums = jnp.exp(leaves - shifts[..., None]).sum(-1)

    per_rank = jax.ShapeDtypeStruct((rows, topk), jnp.int32)
    top_bits, top_columns, log_totals = gpu_kernel(
        _tournament_kernel,
        out_type=(per_rank, per_rank, jax.ShapeDtypeStruct((rows,), jnp.float32)),
        grid=(rows,),
        grid_names=("row",),
        kernel_name="top_logits",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(leaves, bests, sums)
    return lax.bitcast_convert_type(top_bits, jnp.float32), top_columns, log_totals


def _tournament_kernel(leaves: Any, bests: Any, sums: Any, *outputs: Any) -> None:
    top_bits, top_columns, log_totals = outputs
    row, (_, count, leaf) = lax.axis_index("row"), leaves.shape
    across, within = one_warp(), one_warp(min(4, leaf // LANES))
    leaf_ids = plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=across)
    offsets = plgpu.broadcasted_iota(jnp.int32, (leaf,), 0, layout=within)

    def take(rank: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        heads, last_key, last_column = carry
        best = jnp.max(heads)
        winner = first(heads == best, leaf_ids)
        keys = keys_of(plgpu.load(leaves.at[row, winner], layout=within, optimized=False))
        taken_up_to = jnp.where(best == last_key, last_column - winner * leaf, -1)
        offset = first((keys == best) & (offsets > taken_up_to), offsets)
        left = keys < jnp.where(offsets > offset, best + 1, best)
        runner_up = jnp.max(jnp.where(left, keys, SPENT))
        column = winner * leaf + offset
        top_bits[row, rank], top_columns[row, rank] = bits_of(best), column
        return jnp.where(leaf_ids == winner, runner_up, heads), best, column

    leaf_bests, leaf_sums = (
        plgpu.load(ref.at[row], layout=across, optimized=False) for ref in (bests, sums)
    )
    shifts = jnp.where(jnp.abs(leaf_bests) < np.inf, leaf_bests, _LOWEST)
    shift = jnp.max(shifts)
    # A leaf that holds +inf sums to +inf, which a weight of zero must not turn into NaN.
    terms = jnp.where(leaf_sums < np.inf, leaf_sums * jnp.exp(shifts - shift), np.inf)
    log_totals[row] = shift + jnp.log(jnp.sum(terms))
    start = keys_of(leaf_bests), jnp.int32(SPENT), jnp.int32(0)
    lax.fori_loop(0, top_bits.shape[1], take, start)

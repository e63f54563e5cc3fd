"""Routed experts in plain JAX. Only the chosen ones are unpacked and multiplied."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.experts.packing import NO_EXPERT, Packed, dequantize

Matrices = Packed | Float[Array, "experts outputs inputs"]

_MAX_TILE_ROWS = 256
# Bounds the temporary memory, for when XLA does not fuse the unpacking into the product.
_MAX_UNPACKED_VALUES = 2**28


@jax.jit
def expert_terms(
    x: Float[Array, "T hidden"],
    expert_ids: Int32[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Matrices,
    up: Matrices,
    down: Matrices,
) -> Float32[Array, "T k hidden"]:
    experts, width, _ = jax.tree.leaves(gate)[0].shape
    run_tiles = partial(_run_tiles, (gate, up, down), width)
    computed = (expert_ids >= 0) & (expert_ids < experts)
    choices = jnp.where(computed, expert_ids, NO_EXPERT).reshape(-1)
    inputs = jnp.repeat(x, expert_ids.shape[1], 0)
    if len(choices) <= 2 * experts:
        # So few choices share an expert that grouping them would cost more than it saves.
        outputs = run_tiles(inputs[:, None], jnp.maximum(choices, 0))[:, 0]
    else:
        tiled, owners, slots = _group(inputs, choices, experts)
        outputs = run_tiles(tiled, owners).reshape(-1, x.shape[1])
        outputs = outputs.at[slots].get(mode="fill", fill_value=0, unique_indices=True)
    return outputs.reshape(*expert_ids.shape, -1) * routing_weights[..., None]


def _group(
    inputs: Float[Array, "N hidden"], choices: Int32[Array, "N"], experts: int
) -> tuple[Float[Array, "tiles rows hidden"], Int32[Array, "tiles"], Int32[Array, "N"]]:
    """Sorts the rows into tiles. Also returns each tile's expert, and where each row went."""
    rows = min(max(8, 1 << (len(choices) // experts).bit_length() - 1), _MAX_TILE_ROWS)
    tiles = len(choices) // rows + experts
    chosen = choices == jnp.arange(experts)[:, None]
    arrivals = jnp.cumsum(chosen, 1, dtype=jnp.int32)
    tile_counts = -(-arrivals[:, -1] // rows)
    ends = jnp.cumsum(tile_counts)
    first_slots = (ends - tile_counts)[:, None] * rows
    slots = jnp.where(chosen, first_slots + arrivals - 1, 0).sum(0)
    slots = jnp.where(choices == NO_EXPERT, tiles * rows, slots)

    tiled = jnp.zeros((tiles * rows, inputs.shape[1]), inputs.dtype)
    tiled = tiled.at[slots].set(inputs, mode="drop", unique_indices=True)
    owners = jnp.minimum((jnp.arange(tiles)[:, None] >= ends).sum(1), experts - 1)
    return tiled.reshape(tiles, rows, -1), owners, slots


def _run_tiles(
    projections: tuple[Matrices, Matrices, Matrices],
    width: int,
    tiles: Float[Array, "tiles rows hidden"],
    owners: Int32[Array, "tiles"],
) -> Float[Array, "tiles rows hidden"]:
    def run(tile: tuple[Array, Array]) -> Array:
        x, expert = tile
        gate, up, down = (partial(_project, matrices, expert) for matrices in projections)
        return down(jax.nn.silu(gate(x)) * up(x))

    at_once = max(1, _MAX_UNPACKED_VALUES // (3 * tiles.shape[2] * width))
    if len(tiles) <= at_once:
        return jax.vmap(run)((tiles, owners))
    # A power of two usually divides the tile count, which saves compiling a remainder.
    return lax.map(run, (tiles, owners), batch_size=1 << at_once.bit_length() - 1)


def _project(
    matrices: Matrices, expert: Int32[Array, ""], x: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    if isinstance(matrices, Packed):
        matrix = dequantize(matrices.words[expert], matrices.scales[expert], x.dtype)
    else:
        matrix = matrices[expert]
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ri,oi->ro", x, matrix, precision=precision)

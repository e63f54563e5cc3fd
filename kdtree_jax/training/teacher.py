"""Runs the target over a batch, for the states that a drafter reads and learns from.

They stay on the devices, for that one step.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kdtree_jax.decode.packed_prefill import Tiles
from kdtree_jax.decode.prefill import GPU_PREFILL_CHUNK
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import NO_PAGE, AttentionMetadata
from kdtree_jax.runner.compiler import GpuOptions
from kdtree_jax.training.batches import Batch
from pallas_kernels.attention.geometry import PAGE_SIZE

_SMALLEST_PASS = 2 * PAGE_SIZE


class States(NamedTuple):
    taps: tuple[Float[Array, "T hidden"], ...]
    final: Float[Array, "T hidden"]  # after the last norm


def whole_passes(tokens: int) -> int:
    """The least size of batch that holds these tokens and needs one size of pass."""
    unit = GPU_PREFILL_CHUNK if tokens > GPU_PREFILL_CHUNK else _SMALLEST_PASS
    return -(-tokens // unit) * unit


class Teacher:
    """It prefills as the engine does, so a long chat takes no more memory than it does there."""

    def __init__(self, weights: Weights, tap_ids: tuple[int, ...], size: int) -> None:
        # Flattening NNX modules on every call would take longer than a small model's pass.
        self._arrays, structure = jax.tree.flatten(weights)
        self._caches = weights.allocate_caches(size // PAGE_SIZE)
        self._run_pass = jax.jit(
            partial(_run_pass, structure, tap_ids),
            donate_argnums=1,
            compiler_options=GpuOptions().for_xla() if weights.on_gpu else None,
        )

    def __call__(self, batch: Batch) -> States:
        starts = batch.positions[::PAGE_SIZE]
        pages = np.arange(len(starts), dtype=np.int32)  # each tile is cached in its own place
        page_table = (pages - starts // PAGE_SIZE)[:, None] + pages
        in_use = (page_table < len(pages)) & (batch.tokens[::PAGE_SIZE, None] >= 0)
        page_table = np.where(in_use, page_table, NO_PAGE)
        tiles: Any = batch.tokens.reshape(-1, PAGE_SIZE), starts, page_table
        count = GPU_PREFILL_CHUNK // PAGE_SIZE
        passes = []
        for first in range(0, len(pages), count):
            some = Tiles(*(field[first : first + count] for field in tiles))
            self._caches, states = self._run_pass(self._arrays, self._caches, some)
            passes.append(states)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *passes)


def _run_pass(
    structure: Any, tap_ids: tuple[int, ...], arrays: list[Array], caches: Caches, tiles: Tiles
) -> tuple[Caches, States]:
    def on_each_shard(weights: Weights, caches: Caches, tiles: Tiles) -> tuple[Caches, States]:
        metadata = AttentionMetadata.of_sequence(tiles.page_table, tiles.starts, PAGE_SIZE)
        metadata = metadata._replace(write_counts=(tiles.token_ids >= 0).sum(1, dtype=jnp.int32))
        out = weights.target(tiles.token_ids, caches.target, metadata, tap_ids)
        live = tiles.token_ids.reshape(-1, 1) >= 0
        states = jax.tree.map(
            lambda state: jnp.where(live, state.reshape(len(live), -1), 0),
            States(out.taps, out.hidden),
        )
        return caches._replace(target=out.cache), states

    return jax.tree.unflatten(structure, arrays).run_sharded(on_each_shard, caches, tiles)

"""The engine's prefill, in which several prompts share a pass.

A pass is a batch of tiles. Each tile is one page of some prompt, and attends to the pages before
it, whether an earlier pass wrote those or this one does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from kdtree_jax.decode.commit import extend_drafter_cache
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import AttentionMetadata
from pallas_kernels.attention.geometry import PAGE_SIZE


class Tiles(NamedTuple):
    token_ids: Int32[Array, "tiles 64"]  # padded with -1
    starts: Int32[Array, "tiles"]  # the first token's position
    page_table: Int32[Array, "tiles P"]  # of the prompt that the tile belongs to


def prefill_tiles(
    weights: Weights, caches: Caches, tiles: Tiles
) -> tuple[Caches, Float[Array, "tiles 64 hidden"]]:
    """Writes each tile's page in both caches, and returns the target's final states."""
    with jax.named_scope("prefill"):
        return weights.run_sharded(_prefill_tiles, caches, tiles)


def _prefill_tiles(
    weights: Weights, caches: Caches, tiles: Tiles
) -> tuple[Caches, Float[Array, "tiles 64 hidden"]]:
    token_ids, starts, page_table = tiles
    counts = (token_ids >= 0).sum(1, dtype=jnp.int32)
    metadata = AttentionMetadata.of_sequence(page_table, starts, PAGE_SIZE)
    metadata = metadata._replace(write_counts=counts)
    out = weights.target(token_ids, caches.target, metadata, weights.tap_ids)
    caches = caches._replace(target=out.cache)
    return extend_drafter_cache(weights, caches, page_table, starts, out.taps, counts), out.hidden

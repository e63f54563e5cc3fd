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
    # Where each token's embedding lies in the table of images, or -1. None without a vision tower.
    image_rows: Int32[Array, "tiles 64"] | None = None


ImageTable = Float[Array, "rows hidden"]


def prefill_tiles(
    weights: Weights, caches: Caches, tiles: Tiles, image_table: ImageTable | None = None
) -> tuple[Caches, Float[Array, "tiles 64 hidden"]]:
    """Writes each tile's page in both caches, and returns the target's final states."""
    with jax.named_scope("prefill"):
        return weights.run_sharded(_prefill_tiles, caches, (tiles, image_table))


def _prefill_tiles(
    weights: Weights, caches: Caches, inputs: tuple[Tiles, ImageTable | None]
) -> tuple[Caches, Float[Array, "tiles 64 hidden"]]:
    (token_ids, starts, page_table, image_rows), image_table = inputs
    counts = (token_ids >= 0).sum(1, dtype=jnp.int32)
    metadata = AttentionMetadata.of_sequence(page_table, starts, PAGE_SIZE)
    metadata = metadata._replace(write_counts=counts)
    embeddings = weights.target.embed(token_ids)
    if image_rows is not None and image_table is not None:
        seen = image_table.take(image_rows, 0, mode="clip")
        embeddings = jnp.where(image_rows[..., None] >= 0, seen, embeddings)
    out = weights.target(token_ids, caches.target, metadata, weights.tap_ids, embeddings)
    caches = caches._replace(target=out.cache)
    return extend_drafter_cache(weights, caches, page_table, starts, out.taps, counts), out.hidden

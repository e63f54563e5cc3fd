"""The engine's prefill, in which several prompts share a pass.

A pass is a batch of tiles. Each tile is one page of some prompt, and attends to the pages before
it, whether an earlier pass wrote those or this one does. A round's trees may ride along in the
tiles after the prompts', so that the weights are read once for both.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from kdtree_jax.decode.commit import extend_drafter_cache
from kdtree_jax.decode.round import Nodes, Verified
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import AttentionMetadata, Prompts, Riders
from pallas_kernels.attention.geometry import PAGE_SIZE


class Tiles(NamedTuple):
    token_ids: Int32[Array, "tiles 64"]  # padded with -1
    starts: Int32[Array, "tiles"]  # the first token's position
    page_table: Int32[Array, "tiles P"]  # of the prompt that the tile belongs to
    # Where each token's embedding lies in the table of images, or -1. None without a vision tower.
    image_rows: Int32[Array, "tiles 64"] | None = None
    prompts: Prompts = Prompts.ANY


ImageTable = Float[Array, "rows hidden"]


class Prefilled(NamedTuple):
    hidden: Float[Array, "tiles 64 hidden"]  # the target's final states
    verified: Verified | None  # of the nodes, if there are any


def prefill_tiles(
    weights: Weights,
    caches: Caches,
    tiles: Tiles,
    image_table: ImageTable | None = None,
    nodes: Nodes | None = None,
) -> tuple[Caches, Prefilled]:
    """Writes each tile's page in both caches. Only a target with a latent cache takes `nodes`."""
    with jax.named_scope("prefill"):
        return weights.run_sharded(_prefill_tiles, caches, (tiles, image_table, nodes))


def _prefill_tiles(
    weights: Weights, caches: Caches, inputs: tuple[Tiles, ImageTable | None, Nodes | None]
) -> tuple[Caches, Prefilled]:
    (token_ids, starts, page_table, image_rows, prompts), image_table, nodes = inputs
    counts = (token_ids >= 0).sum(1, dtype=jnp.int32)
    metadata = AttentionMetadata.of_sequence(page_table, starts, PAGE_SIZE)
    riders = None
    if nodes is not None:
        node_ids, node_metadata = nodes
        places = jnp.arange(node_ids.size, dtype=jnp.int32).reshape(node_ids.shape)
        riders = Riders(places + PAGE_SIZE * (counts > 0).sum(dtype=jnp.int32), node_metadata)
        token_ids = riders.put(token_ids, node_ids)
    metadata = metadata._replace(write_counts=counts, riders=riders, prompts=prompts)
    embeddings = weights.target.embed(token_ids)
    if image_rows is not None and image_table is not None:
        seen = image_table.take(image_rows, 0, mode="clip")
        embeddings = jnp.where(image_rows[..., None] >= 0, seen, embeddings)
    out = weights.target(token_ids, caches.target, metadata, weights.tap_ids, embeddings)
    caches = caches._replace(target=out.cache)
    caches = extend_drafter_cache(weights, caches, page_table, starts, out.taps, counts)
    if riders is None:
        return caches, Prefilled(out.hidden, None)
    hidden, kv, taps = jax.tree.map(riders.take, (out.hidden, out.kv, out.taps))
    return caches, Prefilled(out.hidden, Verified(hidden, jnp.stack(kv), taps))

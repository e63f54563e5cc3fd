"""A drafter's pass for training: many blocks at once, with no cache and with gradients."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.targets.protocol import Target
from pallas_kernels.matmul import contract


def block_states(
    drafter: DFlash,
    target: Target,
    tokens: Int32[Array, "B T"],
    positions: Int32[Array, "B T"],
    context: tuple[Float[Array, "B T width"], ...],
    anchors: Int32[Array, "B A"],
) -> Float[Array, "B A D hidden"]:
    """The states that `propose` would rank with each anchor as the newest token.

    Anchors index the rows. A row may hold several sequences, each with positions from 0.
    """
    batch, length = tokens.shape
    config = drafter.config
    block = config.block_size
    slots = jnp.arange(block, dtype=jnp.int32)
    starts = jnp.take_along_axis(positions, anchors, 1)
    ours = (starts[..., None] + slots).reshape(batch, -1)
    behind = anchors[..., None, None] - jnp.arange(length)  # how far each token is before it
    in_sequence = (behind > 0) & (behind <= starts[..., None, None])
    apart = slots[:, None] - slots

    def attend(index: int, q: Array, rows: Array) -> Array:
        window, causal = config.layers[index]
        sees_context = in_sequence
        sees_block = (apart >= 0) | (not causal)
        if window is not None and config.window_before_block:
            sees_context &= behind <= window
        elif window is not None:
            sees_context &= behind + slots[:, None] < window
            sees_block &= jnp.abs(apart) < window
        queries = q.reshape(*anchors.shape, block, *q.shape[2:])
        own = rows.reshape(*anchors.shape, block, -1)
        shared = context[index].astype(rows.dtype)
        return _attention(queries, shared, own, sees_context, sees_block).reshape(q.shape)

    ids = drafter.block_ids(jnp.take_along_axis(tokens, anchors, 1)).reshape(batch, -1)
    hidden = drafter.denoise(target.embed(ids), ours, attend)
    return drafter.draft_states(hidden.reshape(*anchors.shape, block, -1))


def _attention(
    queries: Float[Array, "B A block heads head_dim"],
    context: Float[Array, "B T width"],
    own: Float[Array, "B A block width"],
    sees_context: Bool[Array, "B A #block T"],
    sees_block: Bool[Array, "block block"],
) -> Float[Array, "B A block kv_heads group head_dim"]:
    """One softmax over the context and the query's own block. Other blocks are never scored."""
    size = queries.shape[-1]
    (keys, values), (own_keys, own_values) = (
        jnp.split(rows.reshape(*rows.shape[:-1], -1, 2 * size), 2, -1) for rows in (context, own)
    )
    queries = queries.reshape(*own_keys.shape[:-1], -1, size)
    scores = contract("baqhgd,bthd->bhaqgt", queries, keys, jnp.float32) * size**-0.5
    own_scores = contract("baqhgd,bashd->bhaqgs", queries, own_keys, jnp.float32) * size**-0.5
    scores = jnp.where(sees_context[:, None, :, :, None], scores, -jnp.inf)
    own_scores = jnp.where(sees_block[:, None], own_scores, -jnp.inf)

    top = lax.stop_gradient(jnp.maximum(scores.max(-1), own_scores.max(-1)))[..., None]
    odds, own_odds = jnp.exp(scores - top), jnp.exp(own_scores - top)
    mixed = contract("bhaqgt,bthd->bhaqgd", odds.astype(own.dtype), values)
    mixed += contract("bhaqgs,bashd->bhaqgd", own_odds.astype(own.dtype), own_values)
    mixed /= (odds.sum(-1) + own_odds.sum(-1))[..., None]
    return jnp.moveaxis(mixed, 1, 3).astype(own.dtype)


def tables_of(target: Target) -> Any:
    """What a drafter borrows of a sharded target, for use outside `shard_map`."""
    return _Tables(target)


class _Tables:
    """The same arrays as an unsharded model, whose embedding and head XLA partitions by itself."""

    def __init__(self, target: Target) -> None:
        whole: Any = nnx.clone(target)
        for _, module in nnx.iter_modules(whole):
            if hasattr(module, "runtime"):
                module.runtime = replace(target.runtime, shards=1)
        self._whole = whole
        self.embed = whole.embed

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float32[Array, "... vocab"]:
        """Without the padding that makes the shards equal."""
        return self._whole.logits(hidden)[..., : self._whole.config.vocab_size]

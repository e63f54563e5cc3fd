"""A drafter's pass for training: many blocks at once, with no cache and with gradients."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.targets.protocol import Target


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
    starts = jnp.take_along_axis(positions, anchors, 1)
    ours = (starts[..., None] + jnp.arange(block, dtype=jnp.int32)).reshape(batch, -1)
    behind = jnp.repeat(anchors, block, 1)[..., None] - jnp.arange(
        length
    )  # tokens before the anchor
    in_context = (behind > 0) & (behind <= jnp.repeat(starts, block, 1)[..., None])
    owner = jnp.arange(ours.shape[1]) // block
    same_block = jnp.broadcast_to(owner[:, None] == owner, (batch, len(owner), len(owner)))
    distance = ours[..., None] - jnp.concatenate([positions, ours], 1)[:, None]

    def attend(index: int, q: Array, rows: Array) -> Array:
        window, causal = config.layers[index]
        mask = jnp.concatenate([in_context, same_block], -1)
        if causal:
            mask &= distance >= 0
        if window is not None and config.window_before_block:
            mask &= jnp.concatenate([behind <= window, same_block], -1)
        elif window is not None:
            mask &= jnp.abs(distance) < window
        rows = jnp.concatenate([context[index].astype(rows.dtype), rows], 1)
        keys, values = jnp.split(rows.reshape(*rows.shape[:2], -1, 2 * q.shape[-1]), 2, -1)
        return jax.nn.dot_product_attention(q, keys, values, mask=mask[:, None])

    ids = drafter.block_ids(jnp.take_along_axis(tokens, anchors, 1)).reshape(batch, -1)
    hidden = drafter.denoise(target.embed(ids), ours, attend)
    return drafter.draft_states(hidden.reshape(*anchors.shape, block, -1))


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

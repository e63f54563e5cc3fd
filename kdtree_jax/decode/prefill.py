"""The pure loop's prefill: a chunk of every row at a time."""

from functools import partial

import jax
import jax.numpy as jnp

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.commit import emit, extend_caches
from kdtree_jax.decode.state import DecodeState, Rows, Status, window
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import AttentionMetadata

PREFILL_CHUNK = 128
# A pass of any size reads nearly every expert, so a GPU needs this many tokens to be kept busy.
GPU_PREFILL_CHUNK = 2048


def prefill_chunk(weights: Weights, state: DecodeState, chunk: int = PREFILL_CHUNK) -> DecodeState:
    """Caches each waiting row's next `chunk` prompt tokens. The last chunk emits a token."""
    with jax.named_scope("prefill"):
        return DecodeState(*weights.run_sharded(partial(_prefill_chunk, chunk), *state))


def _prefill_chunk(chunk: int, weights: Weights, caches: Caches, rows: Rows) -> tuple[Caches, Rows]:
    target = weights.target
    left = jnp.where(rows.status == Status.PREFILL, rows.prompt_lengths - rows.lengths, 0)
    counts = jnp.minimum(left, chunk)
    token_ids = window(rows.tokens, rows.lengths, counts, chunk)
    metadata = AttentionMetadata.of_sequence(rows.page_table, rows.lengths, chunk)
    out = target(token_ids, caches.target, metadata, weights.tap_ids)

    last = jnp.take_along_axis(out.hidden, counts[:, None, None] - 1, 1, mode="clip")
    choice = choose_tokens(target, last, (rows.lengths + counts)[:, None], rows)
    prompt_done = (left > 0) & (left <= chunk)
    # The writes depend on the final logits only so that XLA runs them after attention has read
    # the cache. Without that order, it copies each layer's whole cache.
    kept = jnp.where(prompt_done & ~choice.valid[:, 0], 0, counts)
    caches, rows = extend_caches(weights, caches, rows, jnp.stack(out.kv), out.taps, kept)
    return caches, emit(rows, choice, offered=prompt_done.astype(jnp.int32))[0]

"""The one step that edits a node's logits before its token is chosen.

A node's history is its row's tokens and then its own path through the tree, never a sibling's. So
it is edited exactly as plain decoding would edit it after those tokens.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from kdtree_jax.decode.state import Rows
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels import Tree


def edit_logits(
    logits: Float32[Array, "B Q vocab_shard"],
    rows: Rows,
    tree: Tree | None,
    runtime: Runtime,
    barred: Int32[Array, "B Q words"] | None = None,
) -> Float32[Array, "B Q vocab_shard"]:
    """In vLLM's order. Without a tree, Q is 1. Neutral settings change no bit.

    `barred` has a bit for each token that a grammar forbids after a node, lowest bit first.
    """
    edits = rows.edits
    if edits is None and barred is None:
        return logits
    shard = _Shard(logits.shape[-1], runtime)
    if barred is not None:
        logits += jnp.where(shard.bits(barred), -jnp.inf, 0)  # adding keeps a NaN in sight
    if edits is None:
        return logits
    logits += shard.totals(edits.bias_ids, edits.bias_values)[:, None]

    depths = 0 if tree is None else tree.node_depths
    too_early = rows.output_lengths[:, None] + depths < edits.min_tokens[:, None]
    stops = shard.part_of(rows.stops) | (shard.totals(edits.eos_ids, 1) > 0)
    logits += jnp.where(too_early[..., None] & stops[:, None], -jnp.inf, 0)

    in_prompt, counts = _history(rows, tree, shard)
    repetition = edits.repetition_penalty[:, None, None]
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(in_prompt | (counts > 0), penalised, logits)
    logits -= edits.frequency_penalty[:, None, None] * counts
    return logits - edits.presence_penalty[:, None, None] * (counts > 0)


class _Shard:
    """This device's slice of the vocabulary, which may end in padding."""

    def __init__(self, width: int, runtime: Runtime) -> None:
        self.width = width
        self.first_id = runtime.shard_index() * width
        self._shards = runtime.shards

    def columns(self, token_ids: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """Out of range for padding, and for another device's tokens."""
        return jnp.where(token_ids >= self.first_id, token_ids - self.first_id, self.width)

    def totals(
        self, token_ids: Int32[Array, "B K"], values: Shaped[Array, "B K"] | int
    ) -> Shaped[Array, "B vocab_shard"]:
        """The sum of the values that each token has."""
        zeros = jnp.zeros((len(token_ids), self.width), jnp.result_type(values))
        rows = jnp.arange(len(token_ids))[:, None]
        return zeros.at[rows, self.columns(token_ids)].add(values, mode="drop")

    def bits(self, words: Int32[Array, "B Q words"]) -> Bool[Array, "B Q vocab_shard"]:
        token_ids = self.first_id + jnp.arange(self.width, dtype=jnp.int32)
        return (words.take(token_ids // 32, 2, mode="clip") >> (token_ids % 32)) & 1 == 1

    def part_of(self, table: Bool[Array, "B vocabulary"]) -> Bool[Array, "B vocab_shard"]:
        padded = jnp.pad(table, ((0, 0), (0, self._shards * self.width - table.shape[1])))
        return lax.dynamic_slice_in_dim(padded, self.first_id, self.width, 1)


def _history(
    rows: Rows, tree: Tree | None, shard: _Shard
) -> tuple[Bool[Array, "B 1 vocab_shard"], Float32[Array, "B #Q vocab_shard"]]:
    """Which tokens the prompt has, and how often each is in the output up to each node.

    Counting afresh keeps no state that a preemption or a rejected draft could spoil.
    """
    batch, length = rows.tokens.shape
    past_prompt = jnp.arange(length) - rows.prompt_lengths[:, None]
    columns = shard.columns(jnp.where(past_prompt < rows.output_lengths[:, None], rows.tokens, -1))
    places = jnp.arange(batch)[:, None], (past_prompt >= 0).astype(jnp.int32), columns
    counts = jnp.zeros((batch, 2, shard.width), jnp.int32).at[places].add(1, mode="drop")
    in_prompt, in_output = jnp.split(counts, 2, 1)
    if tree is not None and (nodes := tree.node_token_ids.shape[1]) > 1:
        # The root is in the output already.
        paths = jnp.where(tree.visibility, tree.node_token_ids[:, None], -1)[..., 1:]
        in_output += shard.totals(paths.reshape(batch * nodes, -1), 1).reshape(batch, nodes, -1)
    return in_prompt > 0, in_output.astype(jnp.float32)

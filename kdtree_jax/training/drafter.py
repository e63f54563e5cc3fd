"""Distils a DFlash drafter from any loaded target's own greedy continuations."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray
from tqdm import trange

from kdtree_jax.decode.loop import generate_tokens
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import Status
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.errors import UserError
from kdtree_jax.layers.cache import AttentionMetadata
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.stored import NamedArrays
from kdtree_jax.targets.protocol import Target
from kdtree_jax.training.optimize import (
    Parameters,
    Schedule,
    as_model,
    initial_parameters,
    optimize,
)

_ANCHORS = 48  # blocks trained in each sequence at once
# A slot counts only if all before it were right, so the loss weights fall off along the block.
_SLOT_DECAY = 4.0


class Rollouts(NamedTuple):
    """Each row is a prompt from the data, the target's continuation, and padding."""

    tokens: Int32[Array, "N T"]
    prompt_lengths: Int32[Array, "N"]
    output_lengths: Int32[Array, "N"]


def roll_out(
    weights: Weights, stream: np.ndarray, *, count: int, batch_size: int, length: int, seed: int
) -> Rollouts:
    """The last third of `length`, or an earlier part after a shorter prompt, is generated."""
    rng = np.random.default_rng(seed)
    new_tokens = length // 3
    width = length - new_tokens
    batch_size = min(batch_size, count)
    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
    batches = []
    for _ in trange(-(-count // batch_size), desc="Continuing prompts", mininterval=10):
        prompts = stream[
            rng.integers(0, len(stream) - width + 1, (batch_size, 1)) + np.arange(width)
        ]
        lengths = 1 + ((width - 1) * rng.random(batch_size) ** 1.5).astype(np.int32)
        outputs, counts, status = jax.device_get(
            generate_tokens(weights, prompts, lengths, params, max_tokens=new_tokens, budget=0)
        )
        if (status != Status.LENGTH).any():
            raise UserError("the target gave non-finite logits, or its tokenizer does not fit it")
        tokens = np.where(np.arange(width) < lengths[:, None], prompts, -1)
        tokens = np.pad(tokens, ((0, 0), (0, new_tokens)), constant_values=-1)
        np.put_along_axis(tokens, lengths[:, None] + np.arange(new_tokens), outputs, 1)
        batches.append((tokens, lengths, counts))
    return Rollouts(*(jnp.asarray(np.concatenate(field)) for field in zip(*batches, strict=True)))


def train_drafter(
    weights: Weights, config: DFlashConfig, rollouts: Rollouts, schedule: Schedule
) -> NamedArrays:
    """The target stays sharded as it was loaded. Every device holds the whole drafter."""
    empty = DFlash(config, Runtime(weights.target.runtime.dtype))

    def objective(
        parameters: Parameters, data: tuple[Weights, Rollouts], key: PRNGKeyArray
    ) -> tuple[Array, Parameters]:
        weights, rollouts = data
        row_key, anchor_key = jax.random.split(key)
        rows = jax.random.randint(row_key, (schedule.batch_size,), 0, len(rollouts.tokens))
        tokens, starts, counts = (field[rows] for field in rollouts)
        choices = (counts - config.block_size + 1)[:, None]
        anchors = starts[:, None] + jax.random.randint(
            anchor_key, (len(rows), _ANCHORS), 0, choices
        )
        taps = lax.stop_gradient(_taps(weights, tokens, config.tap_ids))
        logits = block_logits(
            as_model(empty, parameters), _whole(weights.target), tokens, taps, anchors
        )

        slots = jnp.arange(1, config.block_size)
        labels = jax.vmap(jnp.take)(tokens, anchors[..., None] + slots)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean((0, 1))
        return jnp.average(losses, weights=jnp.exp(-slots / _SLOT_DECAY)), {}

    parameters = initial_parameters(DFlash(config, Runtime("float32")), schedule.seed)
    parameters = optimize(objective, parameters, (weights, rollouts), schedule, weights.mesh)
    return ((name, np.asarray(value).astype(jnp.bfloat16)) for name, value in parameters.items())


def block_logits(
    drafter: DFlash,
    target: Target,
    tokens: Int32[Array, "B T"],
    taps: tuple[Float[Array, "B T hidden"], ...],
    anchors: Int32[Array, "B A"],
) -> Float32[Array, "B A D V"]:
    """What `propose` would score with each anchor as the newest token, all in one pass."""
    batch, length = tokens.shape
    block = drafter.config.block_size
    context_positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), tokens.shape)
    context = drafter.context_kv(taps, context_positions)
    positions = (anchors[..., None] + jnp.arange(block, dtype=jnp.int32)).reshape(batch, -1)
    before_anchor = context_positions[:, None] < jnp.repeat(anchors, block, 1)[..., None]
    owner = jnp.arange(positions.shape[1]) // block
    same_block = jnp.broadcast_to(owner[:, None] == owner, (batch, len(owner), len(owner)))
    distance = positions[..., None] - jnp.concatenate([context_positions, positions], 1)[:, None]

    def attend(index: int, q: Array, rows: Array) -> Array:
        window, causal = drafter.config.layers[index]
        mask = jnp.concatenate([before_anchor, same_block], -1)
        if causal:
            mask &= distance >= 0
        if window is not None:
            mask &= jnp.abs(distance) < window
        rows = jnp.concatenate([context[index], rows], 1)
        keys, values = jnp.split(rows.reshape(*rows.shape[:2], -1, 2 * q.shape[-1]), 2, -1)
        return jax.nn.dot_product_attention(q, keys, values, mask=mask[:, None])

    ids = drafter.block_ids(jnp.take_along_axis(tokens, anchors, 1)).reshape(batch, -1)
    hidden = drafter.denoise(target.embed(ids), positions, attend)
    return drafter.draft_logits(target, hidden.reshape(*anchors.shape, block, -1))


def _taps(
    weights: Weights, tokens: Int32[Array, "B T"], tap_ids: tuple[int, ...]
) -> tuple[Float[Array, "B T hidden"], ...]:
    def run(weights: Weights, caches: Caches, tokens: Array) -> tuple[Caches, tuple[Array, ...]]:
        nothing = jnp.zeros(len(tokens), jnp.int32)
        metadata = AttentionMetadata.of_sequence(nothing[:, None], nothing, tokens.shape[1])
        return caches, weights.target(tokens, caches.target, metadata, tap_ids).taps

    return weights.run_sharded(run, weights.allocate_caches(pages=1), tokens)[1]


def _whole(target: Target) -> Target:
    """The same arrays as an unsharded model, whose embedding and head XLA partitions by itself."""
    whole: Any = nnx.clone(target)
    for _, module in nnx.iter_modules(whole):
        if hasattr(module, "runtime"):
            module.runtime = replace(target.runtime, shards=1)
    return whole

"""Distils a DFlash drafter from any loaded target's own greedy continuations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
from kdtree_jax.training.blocks import block_states, tables_of
from kdtree_jax.training.optimize import (
    SLOT_DECAY,
    Parameters,
    Schedule,
    as_model,
    initial_parameters,
    optimize,
)

_ANCHORS = 48  # blocks trained in each sequence at once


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
    empty = DFlash(config, Runtime(weights.target.runtime.dtype, 1, "xla"))  # has gradients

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
            as_model(empty, parameters), tables_of(weights.target), tokens, taps, anchors
        )

        slots = jnp.arange(1, config.block_size)
        labels = jax.vmap(jnp.take)(tokens, anchors[..., None] + slots)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean((0, 1))
        return jnp.average(losses, weights=jnp.exp(-slots / SLOT_DECAY)), {}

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
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32), tokens.shape)
    context = drafter.context_kv(taps, positions)
    states = block_states(drafter, target, tokens, positions, context, anchors)
    return drafter.draft_logits(target, states)


def _taps(
    weights: Weights, tokens: Int32[Array, "B T"], tap_ids: tuple[int, ...]
) -> tuple[Float[Array, "B T hidden"], ...]:
    def run(weights: Weights, caches: Caches, tokens: Array) -> tuple[Caches, tuple[Array, ...]]:
        nothing = jnp.zeros(len(tokens), jnp.int32)
        metadata = AttentionMetadata.of_sequence(nothing[:, None], nothing, tokens.shape[1])
        return caches, weights.target(tokens, caches.target, metadata, tap_ids).taps

    return weights.run_sharded(run, weights.allocate_caches(pages=1), tokens)[1]

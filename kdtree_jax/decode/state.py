"""The decode loop's state: the caches, and one row for each request."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.seeds import seed_words
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.errors import UserError
from kdtree_jax.layers.sampler import Sampler
from pallas_kernels.trees import PAD


class Status(IntEnum):
    """A row's condition. Pure code cannot raise on a value, so it reports here."""

    IDLE = 0  # its prompt is empty
    PREFILL = 1
    RUNNING = 2
    STOP = 3  # it emitted a stop token
    LENGTH = 4  # it reached max_tokens or the end of the context
    NON_FINITE = 5  # the target's logits for the next token were NaN or infinite
    BAD_PROMPT = 6  # its prompt is longer than its array, or has an id out of range


class LogitEdits(NamedTuple):
    """Each request's settings for `edit_logits`. Both arrays of ids are padded with -1."""

    presence_penalty: Float32[Array, "*B"]
    frequency_penalty: Float32[Array, "*B"]
    repetition_penalty: Float32[Array, "*B"]
    min_tokens: Int32[Array, "*B"]
    eos_ids: Int32[Array, "*B E"]  # as in vLLM, `min_tokens` bars these even under `ignore_eos`
    bias_ids: Int32[Array, "*B K"]
    bias_values: Float32[Array, "*B K"]


class Rows(NamedTuple):
    """While a row runs, `tokens[lengths]` is its newest token: the next root, not yet cached."""

    tokens: Int32[Array, "B max_model_len"]  # the prompt, then the output
    lengths: Int32[Array, "B"]  # tokens in the cache
    prompt_lengths: Int32[Array, "B"]
    output_lengths: Int32[Array, "B"]
    output_limits: Int32[Array, "B"]
    stops: Bool[Array, "B vocabulary"]
    page_table: Int32[Array, "B P"]
    status: Int32[Array, "B"]
    skips_draft: Bool[Array, "B"]  # its next tree is the root alone
    # Without these two, every row is greedy and costs no more than an argmax.
    sampler: Sampler | None = None
    logprobs: Float32[Array, "B max_model_len"] | None = None  # of the output, placed as `tokens`
    edits: LogitEdits | None = None


class DecodeState(NamedTuple):
    caches: Caches
    rows: Rows

    @property
    def status(self) -> Int32[Array, "B"]:
        return self.rows.status

    @property
    def output_lengths(self) -> Int32[Array, "B"]:
        return self.rows.output_lengths

    def output_ids(self, count: int) -> Int32[Array, "B count"]:
        """Each row's first `count` new tokens, padded with -1. The first comes from prefill."""
        return window(self.rows.tokens, self.rows.prompt_lengths, self.rows.output_lengths, count)

    def output_logprobs(self, count: int) -> Float32[Array, "B count"]:
        """The target's log-probabilities of `output_ids`, padded with 0."""
        rows = self.rows
        if rows.logprobs is None:
            raise UserError("log-probabilities were not kept; pass SamplingParams(logprobs=True)")
        return window(rows.logprobs, rows.prompt_lengths, rows.output_lengths, count, padding=0)


def window(
    values: Shaped[Array, "B L"],
    starts: Int32[Array, "B"],
    counts: Int32[Array, "B"],
    width: int,
    padding: int = PAD,
) -> Shaped[Array, "B width"]:
    """`counts` values of each row from `starts`."""
    index = jnp.arange(width, dtype=jnp.int32)
    taken = jnp.take_along_axis(values, starts[:, None] + index, 1, mode="clip")
    return jnp.where(index < counts[:, None], taken, padding)


def stop_table(weights: Weights, params: SamplingParams) -> Bool[Array, "vocabulary"]:
    def table(token_ids: object) -> Array:
        nothing = jnp.zeros(weights.target.config.vocab_size, bool)
        return nothing.at[jnp.asarray(token_ids, jnp.int32)].set(True, mode="drop")

    own = table(weights.stop_token_ids) & jnp.logical_not(params.ignore_eos)
    return own | table(params.stop_token_ids)


def sampler_of(params: SamplingParams, xp: Any = jnp) -> Sampler:
    """One row's, as arrays of `xp`: jax.numpy, or numpy on a host. Under jit a seed is words."""
    seed = 0 if params.seed is None else params.seed
    return Sampler(
        xp.asarray(params.temperature, xp.float32),
        xp.asarray(params.top_k, xp.int32),
        xp.asarray(params.top_p, xp.float32),
        xp.asarray(params.min_p, xp.float32),
        xp.asarray(seed_words(seed) if isinstance(seed, int) else seed, xp.uint32),
    )


def edits_of(
    params: SamplingParams, eos_ids: Sequence[int], biases: int, xp: Any = jnp
) -> LogitEdits:
    """One row's, with room for so many biases."""

    def padded(values: Iterable[Any], dtype: Any, size: int) -> Array:
        given = xp.asarray(list(values), dtype)
        return xp.concatenate([given, xp.full(size - len(given), PAD, dtype)])

    bias = params.logit_bias or {}
    return LogitEdits(
        xp.asarray(params.presence_penalty, xp.float32),
        xp.asarray(params.frequency_penalty, xp.float32),
        xp.asarray(params.repetition_penalty, xp.float32),
        xp.asarray(params.min_tokens, xp.int32),
        # A round size lets models with different stop ids share their programs.
        padded(eos_ids, xp.int32, len(eos_ids) // 8 * 8 + 8),
        padded(bias.keys(), xp.int32, biases),
        padded(bias.values(), xp.float32, biases),
    )


def new_rows(
    tokens: Int32[Array, "B max_model_len"],
    prompt_lengths: Int32[Array, "B"],
    max_tokens: Int32[Array, "B"],
    stops: Bool[Array, "B vocabulary"],
    page_table: Int32[Array, "B P"],
    sampler: Sampler | None = None,
    edits: LogitEdits | None = None,
) -> Rows:
    """Rows that wait for prefill. A row's pages must hold its prompt and its longest output."""
    in_prompt = jnp.arange(tokens.shape[1]) < prompt_lengths[:, None]
    out_of_range = in_prompt & ((tokens < 0) | (tokens >= stops.shape[1]))
    limits = jnp.minimum(max_tokens, tokens.shape[1] - prompt_lengths)
    status = jnp.select(
        [prompt_lengths == 0, (prompt_lengths < 0) | out_of_range.any(1), limits < 1],
        [Status.IDLE, Status.BAD_PROMPT, Status.LENGTH],
        Status.PREFILL,
    ).astype(jnp.int32)
    zeros = jnp.zeros_like(prompt_lengths)
    logprobs = None if sampler is None else jnp.zeros(tokens.shape, jnp.float32)
    return Rows(
        tokens=tokens,
        lengths=zeros,
        prompt_lengths=prompt_lengths,
        output_lengths=zeros,
        output_limits=limits,
        stops=stops,
        page_table=page_table,
        status=status,
        skips_draft=zeros.astype(bool),
        sampler=sampler,
        logprobs=logprobs,
        edits=edits,
    )

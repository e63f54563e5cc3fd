"""The public pure functions. Keyword-only arguments are static."""

from functools import partial
from itertools import chain

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Int32, Shaped

from kdtree_jax.decode.prefill import GPU_PREFILL_CHUNK, PREFILL_CHUNK, prefill_chunk
from kdtree_jax.decode.round import run_round
from kdtree_jax.decode.sampling_params import Sampling, SamplingParams, one_for_each
from kdtree_jax.decode.state import DecodeState, Status, edits_of, new_rows, sampler_of, stop_table
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import require_int
from kdtree_jax.layers.cache import pages_for
from pallas_kernels.checks import Arguments


@partial(jax.jit, static_argnames="max_model_len")
def prefill(
    weights: Weights,
    prompt_ids: Int[Array, "B T"],
    lengths: Int[Array, "B"],
    sampling: Sampling,
    *,
    max_model_len: int,
) -> DecodeState:
    """Allocates a cache, runs the prompts and emits each row's first token.

    Args:
        weights: from `load`.
        prompt_ids: the prompts, left-aligned. Entries past `lengths` are ignored.
        lengths: tokens in each prompt.
        sampling: one `SamplingParams` for all rows, or a list with one each. If none has a seed
            or asks for log-probabilities, the state is greedy and its rounds have no sampler.
        max_model_len: the most tokens that a row may reach, prompt included.
    """
    return _prefill(weights, prompt_ids, lengths, sampling, max_model_len, max_model_len)


@partial(jax.jit, static_argnames=("budget", "topk"))
def decode_round(
    weights: Weights, state: DecodeState, *, budget: int, topk: int | None = None
) -> tuple[DecodeState, Int32[Array, "B N"], Int32[Array, "B"]]:
    """Runs one round, and returns the new state, the new tokens and their counts.

    The tokens are padded with -1 to the longest path that the tree can hold. A finished row
    stays as it is and gets a count of 0. Donate `state` in your own jit to update it in place.

    Args:
        budget: tree nodes besides the root. 0 is plain decoding. It may differ between rounds.
        topk: candidates for each draft position; by default the budget, up to 64.
    """
    shape = TreeShape.fit(budget, topk, weights.drafter, weights.target.config.vocab_size)
    state, result = run_round(weights, state, shape)
    return state, result.tokens, result.counts


@partial(jax.jit, static_argnames=("max_tokens", "budget", "topk", "return_logprobs"))
def generate_tokens(
    weights: Weights,
    prompt_ids: Int[Array, "B T"],
    lengths: Int[Array, "B"],
    sampling: Sampling,
    *,
    max_tokens: int,
    budget: int,
    topk: int | None = None,
    return_logprobs: bool = False,
) -> tuple[Shaped[Array, "B ..."], ...]:
    """Prefills, then runs rounds until every row is finished.

    Returns the new tokens [B, max_tokens] padded with -1, their counts, and each row's `Status`.
    `return_logprobs` adds the tokens' log-probabilities, padded with 0. A row ends at the smaller
    of `max_tokens` and its own `SamplingParams.max_tokens`.
    """
    max_tokens = require_int("max_tokens", max_tokens, 1)
    if budget == 0:
        weights = weights.without_drafter()
    width = Arguments("generate_tokens").integers("prompt_ids", prompt_ids, "B T").shape[1]
    max_model_len = min(width + max_tokens, weights.target.config.max_positions)
    state = lax.while_loop(
        lambda state: (state.status == Status.RUNNING).any(),
        lambda state: decode_round(weights, state, budget=budget, topk=topk)[0],
        _prefill(
            weights, prompt_ids, lengths, sampling, max_model_len, max_tokens, return_logprobs
        ),
    )
    results = state.output_ids(max_tokens), state.output_lengths, state.status
    return (*results, state.output_logprobs(max_tokens)) if return_logprobs else results


def _prefill(
    weights: Weights,
    prompt_ids: Int[Array, "B T"],
    lengths: Int[Array, "B"],
    sampling: Sampling,
    max_model_len: int,
    output_cap: int,
    logprobs: bool = False,
) -> DecodeState:
    check = Arguments("prefill")
    config = weights.target.config
    prompt_ids = check.integers("prompt_ids", prompt_ids, "B T")
    lengths = check.integers("lengths", lengths, "B")
    max_model_len = require_int("max_model_len", max_model_len, 2, config.max_positions)
    batch, width = prompt_ids.shape
    # Shared settings are traced once, however large the batch.
    each = [sampling] if isinstance(sampling, SamplingParams) else one_for_each(sampling, batch)
    for params in each:
        params.check_pure()

    def for_all_rows(*values: Array) -> Array:
        return jnp.broadcast_to(jnp.stack(values), (batch, *values[0].shape))

    max_tokens = for_all_rows(*(jnp.asarray(params.max_tokens, jnp.int32) for params in each))
    sampled = logprobs or any(params.logprobs or params.seed is not None for params in each)
    edits = None
    if any(params.edits_logits for params in each):
        biases = [params.logit_bias or {} for params in each]
        for token_id in chain(*biases):
            require_int("each id of logit_bias", token_id, 0, config.vocab_size - 1)
        room = max(1, *map(len, biases))
        edits = jax.tree.map(
            for_all_rows, *(edits_of(params, weights.stop_token_ids, room) for params in each)
        )
    pages = batch * pages_for(max_model_len)
    rows = new_rows(
        tokens=jnp.pad(prompt_ids, ((0, 0), (0, max_model_len)))[:, :max_model_len],
        prompt_lengths=jnp.where(lengths <= width, lengths, -1),
        max_tokens=jnp.minimum(max_tokens, output_cap),
        stops=for_all_rows(*(stop_table(weights, params) for params in each)),
        page_table=jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1),
        sampler=jax.tree.map(for_all_rows, *map(sampler_of, each)) if sampled else None,
        edits=edits,
    )
    chunk = max(PREFILL_CHUNK, GPU_PREFILL_CHUNK // batch if weights.on_gpu else 0)
    return lax.while_loop(
        lambda state: (state.status == Status.PREFILL).any(),
        lambda state: prefill_chunk(weights, state, min(chunk, width)),
        DecodeState(weights.allocate_caches(pages), rows),
    )

"""Lays requests out as arrays."""

from typing import Any

import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams, seed_words
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.sequence import Sequence
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.layers.sampler import Sampler


def row_inputs(
    weights: Weights, max_model_len: int, requests: list[Sequence | None]
) -> tuple[Any, ...]:
    """The arguments of `new_rows`, on the host. None stands for an idle slot."""
    batch, vocab_size = len(requests), weights.target.config.vocab_size
    tokens = np.zeros((batch, max_model_len), np.int32)
    lengths, max_tokens, top_k = np.zeros((3, batch), np.int32)
    temperature, top_p, min_p = np.zeros((3, batch), np.float32)
    seeds = np.zeros((batch, 2), np.uint32)
    stops = np.zeros((batch, vocab_size), bool)
    page_table = np.zeros((batch, pages_for(max_model_len)), np.int32)
    own_stops = [i for i in weights.stop_token_ids if i < vocab_size]
    for row, request in enumerate(requests):
        if request is None:
            continue
        params: SamplingParams = request.params
        lengths[row], max_tokens[row] = len(request.prompt_ids), params.max_tokens
        tokens[row, : lengths[row]] = request.prompt_ids
        stops[row, [*params.stop_token_ids, *([] if params.ignore_eos else own_stops)]] = True
        page_table[row, : len(request.pages)] = request.pages
        temperature[row], seeds[row] = params.temperature, seed_words(request.seed)
        top_k[row], top_p[row], min_p[row] = params.top_k, params.top_p, params.min_p
    sampler: Any = temperature, top_k, top_p, min_p, seeds
    return tokens, lengths, max_tokens, stops, page_table, Sampler(*sampler)

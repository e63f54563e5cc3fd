"""Penalties, `logit_bias` and `min_tokens`, against a plain numpy loop."""

from dataclasses import replace

import numpy as np
import pytest

from kdtree_jax import SamplingParams, generate_tokens, load_tokenizer
from kdtree_jax.errors import UserError
from tests.support import drafters, draws, toy
from tests.support.requests import PROMPTS, TWENTY

# Two neighbouring ids take turns, in an order that depends on how often each has come.
REPEATING = replace(TWENTY, logit_bias={50: 22, 51: 20}, frequency_penalty=1.5)
EACH = [
    REPEATING,
    replace(TWENTY, repetition_penalty=1.7, presence_penalty=-2, temperature=0.8, seed=1),
    replace(TWENTY, repetition_penalty=0.3, presence_penalty=2, frequency_penalty=-0.1),
    SamplingParams(
        max_tokens=20, logit_bias={toy.EOS: 100, 7: 90}, stop_token_ids=[7], min_tokens=6
    ),
    TWENTY,
]
BINARY_TREE = np.broadcast_to(-1 - 0.1 * np.arange(64) ** 4, (drafters.DEPTH, 64))
SIDE_BRANCHES = {"ranks": (1, 0, 1, 0, 0, 0, 0), "log_probs": BINARY_TREE}


@pytest.fixture(scope="module")
def plain(llm):
    return [completion.token_ids for completion in llm.generate(PROMPTS, EACH)]


def test_a_mixed_batch_gives_the_reference_tokens(plain, outputs):
    for prompt, params, output in zip(PROMPTS, EACH, plain, strict=True):
        draws.assert_edited(prompt, output, params)
    assert [a == b for a, b in zip(plain, outputs, strict=True)] == [False] * 4 + [True]
    assert min(plain[0].count(50), plain[0].count(51)) > 5
    assert (len(plain[3]), plain[3][-1]) == (7, toy.EOS)


@pytest.mark.parametrize("proposals", [{}, SIDE_BRANCHES], ids=["a chain", "side branches"])
def test_a_node_counts_its_ancestors_and_not_its_siblings(proposals, plain, scripted_llm):
    """The drafter offers the right id and its neighbour, so 50 and 51 are all over the tree."""
    completions = scripted_llm(plain, **proposals).generate(PROMPTS, EACH)
    assert [completion.token_ids for completion in completions] == plain
    assert completions[0].stats.acceptance_length > 2


def test_the_pure_loop_edits_alike_on_eight_devices(plain, load_on, toy_target, toy_drafter):
    weights = load_on(8, toy_target, toy_drafter)
    ids, lengths, _ = generate_tokens(weights, *toy.padded(PROMPTS), EACH, max_tokens=20, budget=3)
    assert [row[:n] for row, n in zip(ids.tolist(), lengths.tolist(), strict=True)] == plain


def test_reported_log_probabilities_come_before_the_edits(llm, plain):
    [completion] = llm.generate([PROMPTS[0]], replace(REPEATING, logprobs=3))
    logits = toy.reference_logits(PROMPTS[0] + plain[0])[len(PROMPTS[0]) - 1 : -1]
    draws.assert_scores(logits, plain[0], completion.logprobs, completion.top_logprobs, 3)


def test_min_tokens_bars_the_models_stop_even_where_it_is_ignored(llm):
    params = replace(TWENTY, max_tokens=6, min_tokens=4, logit_bias={toy.EOS: 100})
    [completion] = llm.generate([[1]], params)
    assert [token == toy.EOS for token in completion.token_ids] == [False] * 4 + [True] * 2


def test_a_stop_string_counts_only_once_it_ends_past_min_tokens(llm, toy_target):
    [letter] = load_tokenizer(toy_target).encode("a")
    params = replace(TWENTY, logit_bias={letter: 100}, stop="aaa")
    early, late = llm.generate([[1]] * 2, [params, replace(params, min_tokens=5)])
    assert (len(early.token_ids), early.text) == (3, "")
    assert (len(late.token_ids), late.text, late.finish_reason) == (6, "aaa", "stop")


@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 1},
        {"prompt_logprobs": 0},
        {"n": 2},
        {"cache_salt": "a"},
        {"logit_bias": {320: 1}},
    ],
)
def test_the_pure_functions_refuse_the_rest_by_name(weights, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        params = SamplingParams(**settings)
        generate_tokens(weights, *toy.padded([[1]]), params, max_tokens=2, budget=0)

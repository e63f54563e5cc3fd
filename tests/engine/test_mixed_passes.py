"""Rounds that ride along in prefill passes, against engines that run them apart."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine.auto.tuner import Tuner
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.scheduler.sequence import Sequence
from tests.support import drafters, engines, toy
from tests.support.requests import PLAIN, PROMPTS, TWENTY

# Three streams start first, and two of them cross a page's border beside the long prompts.
LENGTHS = 60, 3, 50, 300, 200, 129
MANY = [[first, *toy.prompt(length - 1, first)] for first, length in enumerate(LENGTHS)]
LONG = SamplingParams(max_tokens=70, ignore_eos=True, logprobs=True)
EACH = [
    LONG,
    SamplingParams(regex=r"[a-m]{3}(-[n-z]{2,4}){12}", temperature=1, seed=3, logprobs=True),
    replace(LONG, temperature=1, top_p=0.9, seed=1, frequency_penalty=1.5),
    replace(LONG, prompt_logprobs=0),
    replace(LONG, max_tokens=2),
    LONG,
]
# The right token is the second of two likely ones, so accepted paths are scattered over the tree.
PROPOSALS = {
    "ranks": (1,) * drafters.DEPTH,
    "log_probs": np.broadcast_to(np.float32([-0.7, -0.7, *[-9] * 62]), (drafters.DEPTH, 64)),
}


def in_one_batch(llm, batch):
    """Saves compiling the others."""
    llm._client.engine.loop._batches.choose = lambda *_, **__: batch
    return llm


def cached(llm, token_ids):
    """The full pages of these tokens, in each layer of the target and of the drafter."""

    def look(loop):
        sequence = Sequence.of(0, 0, token_ids[:-1], LONG, toy.CONTEXT)
        hashes = map(sequence.page_hash, range((len(token_ids) - 1) // 64))
        pages = np.int32(list(map(loop.scheduler.pool.prefix_cache.find, hashes)))
        return [np.asarray(layer)[pages] for layer in jax.tree.leaves(loop.runner.state.caches)]

    return engines.when_idle(llm, look)


@pytest.fixture(scope="module")
def make(toy_target, toy_drafter, weights):
    def make(outputs, **options):
        scripts = [prompt + output for prompt, output in zip(MANY, outputs, strict=True)]
        scripted = drafters.scripted(weights, scripts, **PROPOSALS)
        options = PLAIN | {"tree_budget": 7, "max_num_seqs": 4} | options
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Blueprint, "load", lambda _: scripted)
            return in_one_batch(LLM(toy_target, toy_drafter, **options), Batch(4, Mode.FULL))

    return make


@pytest.fixture(scope="module")
def expected_ids(make):
    with make([[]] * len(MANY)) as llm:
        return [completion.token_ids for completion in llm.generate(MANY, EACH)]


def test_tokens_scores_rounds_and_caches_are_those_of_separate_passes(make, expected_ids):
    apart = make(expected_ids)
    with engines.mixing():
        mixed = make(expected_ids)
    with apart, mixed:
        expected = apart.generate(MANY, EACH)
        with engines.counted_riders() as riders:
            completions = mixed.generate(MANY, EACH)
        assert {2, 3} <= set(riders) and sum(riders) > 20
        assert expected[0].stats.acceptance_length > 2
        for prompt, ours, theirs in zip(MANY, completions, expected, strict=True):
            assert (ours.token_ids, ours.stats.rounds) == (theirs.token_ids, theirs.stats.rounds)
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)
            layers = (cached(llm, prompt + ours.token_ids) for llm in (mixed, apart))
            for pages in zip(*layers, strict=True):
                np.testing.assert_allclose(*pages, atol=1e-4, rtol=0)
        scores = (each[3].prompt_logprobs[1:] for each in (completions, expected))
        np.testing.assert_allclose(*scores, atol=1e-4, rtol=0)
        engines.assert_nothing_is_left(mixed)


def test_auto_neither_chooses_nor_times_a_round_that_rides(make, expected_ids, monkeypatch):
    """With too few pages for all, so that riders are preempted too."""
    read, choose, rounds, choices = EngineLoop._read_round, Tuner.choose, [], []
    monkeypatch.setattr(EngineLoop, "_read_round", lambda *a: rounds.append(a[1]) or read(*a))
    monkeypatch.setattr(Tuner, "choose", lambda *a, **k: choices.append(a) or choose(*a, **k))
    with engines.mixing():
        llm = make(expected_ids, tree_budget="auto", max_cache_tokens=9 * 64)
    with llm:
        completions = llm.generate(MANY, EACH)
        engines.assert_nothing_is_left(llm)
    assert [each.token_ids for each in completions] == expected_ids
    assert any(each.stats.preemptions for each in completions)
    timed = [each.workload is not None for each in rounds]
    assert timed == [not each.rode for each in rounds]
    assert 0 < len(choices) == sum(timed) < len(rounds)


def test_plain_rounds_ride_along_with_a_split_cache(toy_target, outputs):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    with engines.mixing():
        llm = LLM(toy_target, **PLAIN | {"tensor_parallel_size": 2, "context_parallel": True})
    with in_one_batch(llm, Batch(2, Mode.GREEDY)), engines.counted_riders() as riders:
        completions = llm.generate(PROMPTS[::-1], TWENTY)
    assert sum(riders) > 3
    assert [each.token_ids for each in completions] == outputs[::-1]


@pytest.mark.parametrize(
    ("model", "options", "riders"),
    [
        ("kimi-k2.6", {}, (32, 7)),
        ("kimi-k2.6", {"max_num_seqs": 256}, (64, 7)),
        ("kimi-k2.6", {"tree_budget": 0}, (32, 0)),
        ("kimi-k2.6", {"tree_budget": 63}, (8, 63)),
        ("kimi-k2.6", {"max_num_seqs": 1}, None),
        ("qwen3-8b", {}, None),
    ],
)
def test_which_rounds_ride_along_on_a_gpu(model, options, riders):
    models = f"preset:{model}", f"preset:{model}-dflash"
    options = Options(*models, dtype="bfloat16", tensor_parallel_size=8, **options)
    buckets = EngineConfig.make(options, memory=DeviceMemory.named("h200")).buckets
    assert (buckets.riders and (buckets.riders.rows, buckets.riders.tree.budget)) == riders
    most = riders[0] if riders else 0
    assert buckets.rider_tiles(most) <= 8 and buckets.rider_tiles(most + 1) == 0
    assert [buckets.rides_along(most, tiles) for tiles in (8, 9)] == [False, bool(riders)]

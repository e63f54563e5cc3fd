"""A cache that is split over the devices, against one device's whole cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams, generate_tokens
from kdtree_jax.errors import UserError
from kdtree_jax.layers.context_parallel import owners
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.runner.prompt_steps import CopyStep
from tests.support import drafters, engines, probes, ties, toy

# Long enough for eight devices to get a second page. The first prompts leave most devices none,
# and a prompt that ends four tokens short of a page has a whole accepted path cross the border.
CONTEXT = 600
LENGTHS = [1, *(64 * page + offset for page in range(1, 10) for offset in (-4, -1, 0, 1))]
PROMPTS = [[first, *toy.prompt(length - 1, first)] for first, length in enumerate(LENGTHS)]
SCORED = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=True)
OPTIONS = {"dtype": "float32", "tree_budget": 7, "max_num_seqs": 2, "max_cache_tokens": CONTEXT}


def split_over(shards):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    return {"tensor_parallel_size": shards, "context_parallel": True}


def assert_same(completions, expected):
    for ours, theirs in zip(completions, expected, strict=True):
        assert (ours.token_ids, ours.stats.rounds) == (theirs.token_ids, theirs.stats.rounds)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    config = toy.TARGET | {"max_position_embeddings": CONTEXT}
    folder = toy.write_like_kimi(tmp_path_factory.mktemp("long"), config, toy.target_tensors())
    return toy.write_tokenizer(folder)


@pytest.fixture(scope="module")
def whole(target):
    """With the n-gram drafter."""
    return LLM(target, tensor_parallel_size=1, **OPTIONS)


@pytest.fixture(scope="module")
def split(target):
    return LLM(target, **split_over(4), **OPTIONS)


@pytest.fixture(scope="module")
def with_a_perfect_drafter(whole, target, toy_drafter, load_on):
    outputs = [completion.token_ids for completion in whole.generate(PROMPTS, SCORED)]
    toy.assert_greedy(PROMPTS[-1], outputs[-1])
    scripts = [prompt + output for prompt, output in zip(PROMPTS, outputs, strict=True)]

    def generate(tensor_parallel_size, **options):
        weights = load_on(tensor_parallel_size, target, toy_drafter, **options)
        options |= OPTIONS | {"tensor_parallel_size": tensor_parallel_size, "max_num_seqs": 1}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Blueprint, "load", lambda _: drafters.scripted(weights, scripts))
            with LLM(target, toy_drafter, **options) as llm:
                return llm.generate(PROMPTS, SCORED)

    return generate


@pytest.mark.parametrize("shards", [2, 4, 8])
def test_prompts_and_accepted_paths_around_every_border(shards, with_a_perfect_drafter):
    completions = with_a_perfect_drafter(**split_over(shards))
    assert {completion.stats.rounds for completion in completions} == {2}
    assert_same(completions, with_a_perfect_drafter(1))


def test_prefix_hits_and_samples_that_copy_a_page(whole, split):
    prompt = toy.prompt(200, seed=200)
    groups = replace(SCORED, n=3, temperature=1, seed=1)
    with engines.recorded_steps(split) as steps:
        samples = split.generate([prompt], groups)
    assert CopyStep() in steps
    assert_same(samples, whole.generate([prompt], groups))

    next_turn = [prompt + samples[0].token_ids + [1, 2, 3]]
    [hit] = split.generate(next_turn, SCORED)
    assert hit.stats.cached_tokens == 192
    toy.assert_greedy(next_turn[0], hit.token_ids)


def test_preempted_requests_resume(whole, split):
    prompts = [toy.prompt(length, seed=length) for length in (250, 300)]
    long = replace(SCORED, max_tokens=90)
    completions = split.generate(prompts, long)
    assert sum(completion.stats.preemptions for completion in completions) > 0
    for completion, prompt in zip(completions, prompts, strict=True):
        [alone] = whole.generate([prompt], long)
        assert completion.token_ids == alone.token_ids
        np.testing.assert_allclose(completion.logprobs, alone.logprobs, atol=1e-4, rtol=0)
    engines.assert_nothing_is_left(split)


def test_a_grammar_and_a_scored_prompt(whole, split):
    params = SamplingParams(regex="[a-z]{12}", logprobs=True, prompt_logprobs=0)
    ours, theirs = (llm.generate([toy.prompt(122, seed=122)], params) for llm in (split, whole))
    assert_same(ours, theirs)
    scores = [each[0].prompt_logprobs[1:] for each in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("joined", [False, True])
def test_the_pure_loop(joined, load_on, weights, toy_target, toy_drafter):
    """With the DFlash drafter's own trees, and also with the weights as a GPU holds them."""
    inputs = *toy.padded([toy.prompt(length) for length in (3, 60, 260)]), probes.UNSTOPPED
    static = {"max_tokens": 10, "budget": 7, "return_logprobs": True}
    expected_ids, *_, expected_logprobs = generate_tokens(weights, *inputs, **static)
    split = load_on(2, toy_target, toy_drafter, context_parallel=True)
    if joined:
        split = probes.as_on_a_gpu(split)
    ids, *_, logprobs = generate_tokens(split, *inputs, **static)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-4, rtol=0)


def test_bfloat16_stays_within_rounding(load_on, weights, toy_target, toy_drafter):
    prompts = [toy.prompt(length) for length in (60, 130)]
    split = load_on(2, toy_target, toy_drafter, dtype="bfloat16", context_parallel=True)
    outputs, _ = probes.generate(split, prompts, budget=0)
    assert list(map(len, outputs)) == [30, 30]
    ties.assert_within_rounding(weights, prompts, outputs)


@pytest.mark.parametrize("shards", [2, 3, 8, 16])
def test_no_stride_gives_one_device_far_more_than_its_share(shards):
    """A fixed start would give it every page. The worst here is 1.27 shares, on 16 devices."""
    devices = np.asarray(owners(np.arange(2**17 * shards // 2, dtype=np.int32), shards))
    assert (np.sort(devices.reshape(-1, shards)) == np.arange(shards)).all()
    for stride in range(1, 65):
        assert np.bincount(devices[::stride][:1024]).max() < 1.3 * 1024 / shards


def test_it_is_refused_by_name_without_mla(tmp_path):
    with pytest.raises(UserError, match="context_parallel needs a model with MLA"):
        LLM(toy.write_config(tmp_path, toy.QWEN3), context_parallel=True)
    with pytest.raises(UserError, match="context_parallel must be True or False"):
        LLM(context_parallel="false")

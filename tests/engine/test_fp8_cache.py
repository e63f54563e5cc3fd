"""`kv_cache_dtype="fp8"` in float32 arithmetic, against a reference that rounds its entries too."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.errors import UserError
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.runner.prompt_steps import CopyStep
from tests.support import drafters, engines, probes, toy

# The last prompt takes two prefill passes, and the second's first accepted path crosses a page.
PROMPTS = [[first, *toy.prompt(length, first)] for first, length in enumerate([2, 59, 150])]
SCORED = SamplingParams(max_tokens=16, ignore_eos=True, logprobs=True)
FP8 = {"dtype": "float32", "kv_cache_dtype": "fp8"}


def reference(prompt, output, fp8=True):
    """Its greedy tokens after each token, and its log-probabilities of `output`."""
    logits = toy.reference_logits([*prompt, *output], fp8=fp8)[len(prompt) - 1 : -1]
    return logits.argmax(-1).tolist(), probes.log_softmax(logits)[range(len(output)), output]


def assert_right(prompt, completion):
    """A tie in the rounding moves a log-probability too, but far less than all of it does."""
    tokens, logprobs = reference(prompt, completion.token_ids)
    _, unrounded = reference(prompt, completion.token_ids, fp8=False)
    assert completion.token_ids == tokens
    assert abs(completion.logprobs - logprobs).mean() < abs(unrounded - logprobs).mean() / 4


@pytest.fixture(scope="module")
def plain(toy_target):
    with LLM(toy_target, tree_budget=0, tensor_parallel_size=1, max_num_seqs=1, **FP8) as llm:
        return llm.generate(PROMPTS, SCORED)


def test_plain_decoding_is_the_references(plain):
    for prompt, completion in zip(PROMPTS, plain, strict=True):
        assert_right(prompt, completion)


def test_batched_trees_on_a_split_cache_with_riders_hits_and_copies(
    plain, load_on, toy_target, toy_drafter, monkeypatch
):
    """Every draft is right, so each token is chosen at a node that attends to other nodes."""
    options = FP8 | {"context_parallel": True}
    shards = min(4, jax.device_count())
    scripts = [prompt + each.token_ids for prompt, each in zip(PROMPTS, plain, strict=True)]
    weights = drafters.scripted(load_on(shards, toy_target, toy_drafter, **options), scripts)
    monkeypatch.setattr(Blueprint, "load", lambda _: weights)
    options |= {"tensor_parallel_size": shards, "tree_budget": 7, "max_num_seqs": 4}
    with engines.mixing(), LLM(toy_target, toy_drafter, **options) as llm:
        with engines.counted_riders() as riders:
            completions = llm.generate(PROMPTS, SCORED)
        with engines.recorded_steps(llm) as steps:
            hit, copy = llm.generate(PROMPTS[-1:], replace(SCORED, n=2))
    assert [each.token_ids for each in completions] == [each.token_ids for each in plain]
    assert sum(riders) > 0  # some rounds were part of a prefill pass
    assert {each.stats.rounds for each in completions} == {2}
    assert (hit.stats.cached_tokens, CopyStep() in steps) == (128, True)
    for prompt, each in zip(PROMPTS + PROMPTS[-1:] * 2, [*completions, hit, copy], strict=True):
        assert_right(prompt, each)


def test_the_weights_as_a_gpu_holds_them_round_too(load_on, toy_target, toy_drafter):
    weights = probes.as_on_a_gpu(load_on(1, toy_target, toy_drafter, kv_cache_dtype="fp8"))
    logits = probes.target_logits(weights, PROMPTS[1])
    rounded, exact = (toy.reference_logits(PROMPTS[1], fp8) for fp8 in (True, False))
    assert abs(logits - rounded).mean() < abs(exact - rounded).mean() / 4


def test_only_the_targets_pages_shrink_and_programs_differ(
    weights, load_on, toy_target, toy_drafter
):
    rounding = load_on(1, toy_target, toy_drafter, kv_cache_dtype="fp8")
    usual, small = (each.allocate_caches(1) for each in (weights, rounding))
    assert (small.target[0].dtype, small.target[0][0, 0].nbytes) == (np.int16, 64 + 2 * 64)
    assert small.drafter[0].nbytes == usual.drafter[0].nbytes
    # A compiled program's file is named by this.
    assert repr(jax.tree.structure(rounding)) != repr(jax.tree.structure(weights))


@pytest.mark.parametrize(
    ("config", "value", "problem"),
    [
        (toy.QWEN3, "fp8", "kv_cache_dtype fp8 needs a model with MLA"),
        (toy.TARGET | {"qk_rope_head_dim": 2}, "fp8", "qk_rope_head_dim of at least 4"),
        (toy.TARGET, "fp8_e5m2", "kv_cache_dtype must be .*auto.*fp8"),
    ],
)
def test_it_is_refused_by_name(config, value, problem, tmp_path):
    with pytest.raises(UserError, match=problem):
        LLM(toy.write_config(tmp_path, config), kv_cache_dtype=value)

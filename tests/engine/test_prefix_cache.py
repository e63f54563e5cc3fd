"""Hits and preemptions change nothing but the work that is done."""

from dataclasses import replace

import numpy as np
import pytest

from kdtree_jax import LLM, load_tokenizer
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine.auto.budget import BudgetPolicy
from kdtree_jax.options import Options
from tests.support import engines, toy
from tests.support.requests import PLAIN, PROMPTS, TWENTY


@pytest.fixture
def cold(llm):
    llm.reset_prefix_cache()
    return llm


def cached_pages(llm):
    """What each page in the prefix cache holds, in the first layer."""

    def look(loop):
        pages = np.asarray(loop.runner.state.caches.target[0])
        return {page: pages[page].copy() for page in loop.scheduler.pool.prefix_cache._hashes}

    return engines.when_idle(llm, look)


@pytest.mark.parametrize(("length", "hit"), [(63, 0), (64, 0), (65, 64), (128, 64), (129, 128)])
def test_a_hit_leaves_a_token_to_compute_and_writes_no_shared_page(cold, length, hit):
    prompt = toy.prompt(length, seed=length)
    [first] = cold.generate([prompt], TWENTY)
    before = cached_pages(cold)
    again, other = cold.generate([prompt, [*prompt[:-1], prompt[-1] ^ 1]], TWENTY)
    assert [each.stats.cached_tokens for each in (first, again, other)] == [0, hit, hit]
    assert again.token_ids == first.token_ids
    toy.assert_greedy(prompt, again.token_ids)
    toy.assert_greedy([*prompt[:-1], prompt[-1] ^ 1], other.token_ids)
    after = cached_pages(cold)
    assert before and all(np.array_equal(page, after[number]) for number, page in before.items())


def test_the_next_turn_hits_on_an_output_that_a_stop_string_cut(cold, toy_target):
    prompt = toy.prompt(60, seed=60)
    [whole] = cold.generate([prompt], TWENTY)
    cold.reset_prefix_cache()
    [cut] = cold.generate([prompt], replace(TWENTY, stop=whole.text[-3:]))
    assert len(cut.token_ids) > 4 and cut.finish_reason == "stop"
    turn = prompt + cut.token_ids[:-1] + load_tokenizer(toy_target).encode("x" * 70)
    [reply] = cold.generate([turn], TWENTY)
    assert reply.stats.cached_tokens == 64
    toy.assert_greedy(turn, reply.token_ids)


def test_requests_that_arrive_together_compute_their_prefix_once(cold):
    prompts = [[*PROMPTS[3], last] for last in (1, 2)]
    before = engines.prefill_tokens(cold)
    completions = cold.generate(prompts, TWENTY)
    assert engines.prefill_tokens(cold) - before == 301 + 45
    twins = cold.generate([toy.prompt(100, seed=100)] * 2, TWENTY)
    assert [each.stats.cached_tokens for each in completions + twins] == [0, 256, 0, 100]
    for prompt, completion in zip(prompts, completions, strict=True):
        toy.assert_greedy(prompt, completion.token_ids)
    for twin in twins:
        toy.assert_greedy(toy.prompt(100, seed=100), twin.token_ids)


def test_another_salt_a_reset_and_the_switch_each_give_no_hit(cold, toy_target):
    def hit(llm, salt=None):
        [completion] = llm.generate([PROMPTS[2]], replace(TWENTY, max_tokens=1, cache_salt=salt))
        return completion.stats.cached_tokens

    assert [hit(cold, salt) for salt in (None, "a", "b", "None", "a", None)] == [0] * 4 + [128] * 2
    cold.reset_prefix_cache()
    assert hit(cold) == 0
    with LLM(toy_target, **PLAIN, enable_prefix_caching=False) as uncached:
        assert [hit(uncached), hit(uncached)] == [0, 0]


@pytest.mark.parametrize("earlier_budget", [0, 7])
def test_a_hit_drafts_the_same_trees_as_a_cold_run(
    earlier_budget, toy_target, toy_drafter, monkeypatch
):
    """The toy drafter has a sliding and a full layer. It is never right, so its trees are what
    would show a broken cache."""
    options = Options(
        model=toy_target, draft_model=toy_drafter, tensor_parallel_size=1, dtype="float32"
    )
    config = EngineConfig.make(replace(options, max_num_seqs=1))
    trees = []
    client = EngineClient(config, lambda _, result: trees.append(result.tree.logw))

    def run(prompt, max_tokens, budget):
        trees.clear()
        monkeypatch.setattr(BudgetPolicy, "choose", lambda *_: budget)
        params = replace(TWENTY, max_tokens=max_tokens, logprobs=True)
        [completion] = client.complete([config.inputs.request(prompt, params)])
        return completion, np.array(trees)

    prompt = toy.prompt(100, seed=5)
    earlier, _ = run(prompt, 40, earlier_budget)
    assert earlier.stats.plain_rounds == (0 if earlier_budget else 39)
    warm, warm_trees = run(prompt + earlier.token_ids, 10, budget=7)
    client.engine.reset_prefix_cache()
    cold, cold_trees = run(prompt + earlier.token_ids, 10, budget=7)
    assert (warm.stats.cached_tokens, cold.stats.cached_tokens) == (128, 0)
    assert (warm.token_ids, warm.stats.rounds) == (cold.token_ids, cold.stats.rounds)
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, atol=1e-4, rtol=0)
    np.testing.assert_allclose(warm_trees, cold_trees, atol=1e-4, rtol=0)


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_give_their_solo_tokens(caching, llm, toy_target):
    """The pool holds just the longest request."""
    prompts = [toy.prompt(length, seed=length) for length in (190, 120, 60, 310)]
    sampled = replace(TWENTY, temperature=1, logprobs=True)
    each = [replace(sampled, max_tokens=n, seed=n) for n in (10, 200, 150, 90)]
    solo = [llm.generate([prompt], params)[0] for prompt, params in zip(prompts, each, strict=True)]
    pool = {"max_cache_tokens": toy.CONTEXT, "enable_prefix_caching": caching}
    with LLM(toy_target, **PLAIN, **pool) as small:
        completions = small.generate(prompts, each)
        engines.assert_nothing_is_left(small)
    assert sum(completion.stats.preemptions for completion in completions) > 0
    for completion, alone in zip(completions, solo, strict=True):
        assert completion.token_ids == alone.token_ids
        np.testing.assert_allclose(completion.logprobs, alone.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("at_steps", [(1,), (5, 9)], ids=["in mid-prefill", "twice"])
def test_a_tree_request_resumes_wherever_it_is_preempted(at_steps, perfect, outputs, monkeypatch):
    scheduler = engines.when_idle(perfect, lambda loop: loop.scheduler)
    schedule, states = scheduler.schedule, []

    def preempting():
        for sequence in list(scheduler.running):
            states.append(sequence.decoding)
            if len(states) in at_steps:
                scheduler._preempt(sequence)
                scheduler.pool.evict_unused()
        return schedule()

    perfect.reset_prefix_cache()
    monkeypatch.setattr(scheduler, "schedule", preempting)
    [completion] = perfect.generate([PROMPTS[3]], TWENTY)
    assert [states[step - 1] for step in at_steps] == [len(at_steps) > 1] * len(at_steps)
    assert (completion.token_ids, completion.stats.preemptions) == (outputs[3], len(at_steps))

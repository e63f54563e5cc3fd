"""Drafts are ranked with the noise that the target will sample with."""

from dataclasses import replace

import jax
import numpy as np

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.decode.state import sampler_of
from kdtree_jax.layers.sampler import gumbel_noise
from tests.support import conditioned, draws, toy
from tests.support.requests import PLAIN

# At this temperature the noise alone decides, so even a random drafter knows what will be drawn.
HOT = SamplingParams(max_tokens=17, temperature=1e6, seed=2**40 + 3, ignore_eos=True)


def test_the_engines_chain_foresees_each_rows_own_draws(toy_target, toy_drafter):
    prompts = [toy.prompt(5), toy.prompt(9, seed=1)]
    each = [HOT, replace(HOT, seed=4)]
    with LLM(toy_target, toy_drafter, **PLAIN | {"tree_budget": 7, "draft_topk": 1}) as llm:
        completions = llm.generate(prompts, each)
    for prompt, params, completion in zip(prompts, each, completions, strict=True):
        draws.assert_sampled(prompt, completion.token_ids, params, None)
        assert completion.stats.rounds == 2


def test_a_split_and_reduced_vocabulary_gets_the_targets_noise_and_greedy_rows_none(
    load_on, toy_target, tmp_path
):
    weights = load_on(
        8 if jax.device_count() >= 8 else 1, toy_target, conditioned.write("dspark", tmp_path)
    )
    each = [
        HOT,
        *(replace(HOT, **cold) for cold in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0})),
    ]
    sampler = jax.tree.map(
        lambda *rows: np.stack(rows), *(sampler_of(params, np) for params in each)
    )

    def propose(weights, caches, sampler):
        history = np.zeros((4, 1), np.int32), np.ones((4, 64), np.int32), np.full(4, 5, np.int32)
        return weights.drafter.propose(weights.target, caches.drafter, *history, 1, sampler)

    run = jax.jit(lambda weights, *inputs: weights.read_sharded(propose, *inputs))
    log_probs, ids, _ = jax.device_get(run(weights, weights.allocate_caches(1), sampler))
    kept = np.flatnonzero(conditioned.reduced_vocabulary()[0])
    noise = gumbel_noise(sampler.seed[:1], np.int32([[6, 7, 8, 9]]), kept)
    np.testing.assert_array_equal(ids[0, :, 0], kept[np.argmax(noise[0], -1)])
    for row in 2, 3:
        np.testing.assert_array_equal(ids[row], ids[1])
        np.testing.assert_allclose(log_probs[row], log_probs[1], atol=1e-5)
    assert (log_probs[1] < -0.01).all()

import numpy as np
import pytest

from kdtree_jax import LLM
from kdtree_jax.loading.blueprint import Blueprint
from tests.support import drafters, toy
from tests.support.requests import PLAIN, PROMPTS, TWENTY


@pytest.fixture(scope="session")
def llm(toy_target):
    return LLM(toy_target, **PLAIN)


@pytest.fixture(scope="session")
def outputs(llm):
    return [completion.token_ids for completion in llm.generate(PROMPTS, TWENTY)]


@pytest.fixture(scope="session")
def poisoned_target(outputs, tmp_path_factory):
    """The fifth token of the second prompt's output embeds as NaN."""
    tensors, poison = toy.target_tensors(), outputs[1][4]
    assert poison not in PROMPTS[0] + outputs[0] + PROMPTS[1] + outputs[1][:4]
    tensors["model.embed_tokens.weight"][poison] = np.nan
    return toy.write_like_kimi(tmp_path_factory.mktemp("poisoned"), toy.TARGET, tensors)


@pytest.fixture(scope="session")
def scripted_llm(toy_target, toy_drafter, weights):
    """Makes an LLM whose drafter knows some outputs. It has too few pages for all its slots."""

    def make(outputs, tree_budget=7, weights=weights, **proposals):
        scripts = [prompt + output for prompt, output in zip(PROMPTS, outputs, strict=True)]
        scripted = drafters.scripted(weights, scripts, **proposals)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Blueprint, "load", lambda _: scripted)
            options = {"tree_budget": tree_budget, "max_cache_tokens": 7 * 64}
            return LLM(toy_target, toy_drafter, **PLAIN | options)

    return make


@pytest.fixture(scope="session")
def perfect(scripted_llm, outputs):
    return scripted_llm(outputs)

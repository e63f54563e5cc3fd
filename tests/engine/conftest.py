from dataclasses import replace

import pytest

from kdtree_jax import LLM
from kdtree_jax.engine.buckets import Buckets
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.memory_plan import MemoryPlan
from tests.support import drafters
from tests.support.requests import PLAIN, PROMPTS, TWENTY


@pytest.fixture(scope="session")
def llm(toy_target):
    return LLM(toy_target, **PLAIN)


@pytest.fixture(scope="session")
def outputs(llm):
    return [completion.token_ids for completion in llm.generate(PROMPTS, TWENTY)]


@pytest.fixture(scope="session")
def scripted_llm(toy_target, toy_drafter, weights):
    """Makes an LLM whose drafter knows some outputs. It has too few pages for all its slots."""

    def make(outputs, tree_budget=7, rounds=None, **proposals):
        scripts = [prompt + output for prompt, output in zip(PROMPTS, outputs, strict=True)]
        scripted, plan = drafters.scripted(weights, scripts, **proposals), MemoryPlan.make
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Blueprint, "load", lambda _: scripted)
            patch.setattr(MemoryPlan, "make", lambda *a, **k: replace(plan(*a, **k), pages=7))
            if rounds is not None:
                buckets = Buckets.make
                patch.setattr(
                    Buckets, "make", lambda *a, **k: replace(buckets(*a, **k), rounds=rounds)
                )
            return LLM(toy_target, toy_drafter, **PLAIN | {"tree_budget": tree_budget})

    return make


@pytest.fixture(scope="session")
def perfect(scripted_llm, outputs):
    return scripted_llm(outputs)

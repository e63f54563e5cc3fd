"""A thinking budget, a choice, truncation and kept stop strings, on the toy model."""

from dataclasses import replace

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.runner.buckets import Batch, Mode
from tests.support import toy
from tests.support.requests import PROMPTS, TWENTY

THINK, END_THINK = (toy.SPECIAL_IDS[name] for name in ("<think>", "</think>"))
THINKING = [[*prompt, THINK] for prompt in PROMPTS]
EACH = [
    replace(TWENTY, thinking_token_budget=0),
    replace(TWENTY, thinking_token_budget=4, temperature=1, top_p=0.9, seed=1),
    replace(TWENTY, thinking_token_budget=8, frequency_penalty=1),
    replace(TWENTY, thinking_token_budget=11),
    replace(TWENTY, thinking_token_budget=20),
]


def ids(completions):
    return [completion.token_ids for completion in completions]


@pytest.fixture(scope="module")
def unlimited(llm):
    return ids(llm.generate(THINKING, [replace(p, thinking_token_budget=None) for p in EACH]))


@pytest.fixture(scope="module")
def limited(llm):
    return ids(llm.generate(THINKING, EACH))


def test_the_thought_closes_at_its_budget_and_the_model_goes_on_from_there(llm, unlimited, limited):
    for params, free, ours in zip(EACH, unlimited, limited, strict=True):
        budget = params.thinking_token_budget
        assert END_THINK not in free[: budget + 1]
        assert ours[: budget + 1] == [*free[:budget], END_THINK][:20]
    toy.assert_greedy(THINKING[3] + limited[3][:12], limited[3][12:])
    # An output that comes back as a prompt has spent that much of its budget.
    [rest] = llm.generate([THINKING[3] + limited[3][:5]], replace(EACH[3], max_tokens=15))
    assert rest.token_ids == limited[3][5:]


@pytest.mark.parametrize("drafts", ["limited", "unlimited"])
def test_a_tree_gives_the_same_tokens_whether_it_closes_the_thought_or_runs_on(
    drafts, scripted_llm, limited, request
):
    with scripted_llm([[THINK, *each] for each in request.getfixturevalue(drafts)]) as llm:
        llm._client.engine.loop._batches.choose = lambda *_, **__: Batch(2, Mode.FULL)
        completions = llm.generate(THINKING, EACH)
    assert ids(completions) == limited
    assert completions[3].stats.acceptance_length > (4 if drafts == "limited" else 1.5)


def test_an_answer_is_one_of_the_choices(llm):
    choice = ["a.b", "(é)|\n", "a", "\\d+ /"]
    params = SamplingParams(choice=choice, temperature=5, seed=0, n=24)
    completions = llm.generate([PROMPTS[0]], params)
    assert {each.text for each in completions} == set(choice)
    assert {each.finish_reason for each in completions} == {"stop"}


def test_a_truncated_prompt_is_its_last_tokens(llm, outputs):
    params = replace(TWENTY, truncate_prompt_tokens=len(PROMPTS[1]))
    assert ids(llm.generate([toy.prompt(1000) + PROMPTS[1], PROMPTS[0]], params)) == outputs[1::-1]


def test_a_stop_string_or_an_ordinary_stop_token_can_stay_in_the_text(llm):
    alphabet = SamplingParams(regex="abcdef", include_stop_str_in_output=True)
    each = [replace(alphabet, stop="cd"), replace(alphabet, stop_token_ids=[ord("c")]), alphabet]
    assert [c.text for c in llm.generate([PROMPTS[0]] * 3, each)] == ["abcd", "abc", "abcdef"]
    assert "".join(llm.stream_generate(PROMPTS[0], each[0])) == "abcd"

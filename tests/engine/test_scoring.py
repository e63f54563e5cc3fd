"""Prompts' log-probabilities, groups of samples, and calls with several conversations."""

import json
import sys
from dataclasses import replace

import pytest

from kdtree_jax import SamplingParams, generate
from kdtree_jax.client import client
from kdtree_jax.errors import UserError
from tests.support import commands, draws, engines, toy
from tests.support.requests import PROMPTS, TWENTY

SCORE = SamplingParams(max_tokens=0, prompt_logprobs=4)


def assert_prompt_scored(prompt, completion, count=4):
    first, *logprobs = completion.prompt_logprobs
    first_top, *top = completion.prompt_top_logprobs
    assert first is None and first_top is None
    draws.assert_scores(toy.reference_logits(prompt)[:-1], prompt[1:], logprobs, top, count)


def test_prompts_are_scored_across_page_borders_up_to_the_full_context(llm):
    """They are one text's prefixes, so each could have hit the pages of the one before."""
    prompts = [toy.prompt(toy.CONTEXT)[:length] for length in (1, 2, 64, 65, 129, 129, toy.CONTEXT)]
    for prompt, completion in zip(prompts, llm.generate(prompts, SCORE), strict=True):
        assert (completion.token_ids, completion.text, completion.finish_reason) == (
            [],
            "",
            "length",
        )
        assert_prompt_scored(prompt, completion)
    [later] = llm.generate([prompts[4]], replace(TWENTY, max_tokens=1))
    assert (later.stats.cached_tokens, later.prompt_logprobs) == (128, None)


def test_a_prompt_preempted_while_it_is_scored_loses_and_repeats_no_score(
    llm, outputs, monkeypatch
):
    scheduler = engines.when_idle(llm, lambda loop: loop.scheduler)
    schedule, steps = scheduler.schedule, []

    def preempting():
        steps.extend(scheduler.running)
        if len(steps) in (2, 9) and scheduler.running:
            scheduler._preempt(scheduler.running[0])
        return schedule()

    monkeypatch.setattr(scheduler, "schedule", preempting)
    [completion] = llm.generate([PROMPTS[3]], replace(TWENTY, prompt_logprobs=4))
    assert (completion.token_ids, completion.stats.preemptions) == (outputs[3], 2)
    assert_prompt_scored(PROMPTS[3], completion)


def test_true_and_zero_ask_for_no_alternative_and_one_for_one(llm):
    each = [
        replace(TWENTY, max_tokens=2, logprobs=k, prompt_logprobs=k) for k in (True, 0, 1, False)
    ]
    completions = llm.generate([PROMPTS[0]] * 4, each)
    assert [c.logprobs is not None for c in completions] == [True, True, True, False]
    assert [c.prompt_logprobs is not None for c in completions] == [True, True, True, False]
    assert [c.top_logprobs and len(c.top_logprobs[0]) for c in completions] == [None, None, 1, None]
    assert [c.prompt_top_logprobs is not None for c in completions] == [False, False, True, False]


def test_samples_share_one_prefill_and_have_consecutive_seeds(llm):
    prompt = toy.prompt(300, seed=77)
    params = replace(TWENTY, max_tokens=5, temperature=1, seed=2**64 - 1, n=2, prompt_logprobs=4)
    before = engines.prefill_tokens(llm)
    *samples, other = llm.generate([prompt, [1]], [params, TWENTY])
    assert engines.prefill_tokens(llm) - before == 300 + 1
    assert len(other.token_ids) == 20
    for sample, seed in zip(samples, (2**64 - 1, 0), strict=True):
        draws.assert_sampled(prompt, sample.token_ids, replace(params, seed=seed))
        assert_prompt_scored(prompt, sample)
    unseeded = llm.generate([[1]], replace(TWENTY, temperature=1.5, n=5))
    assert len({tuple(sample.token_ids) for sample in unseeded}) == 5
    with pytest.raises(UserError, match="n is 2, but a stream is one sample"):
        llm.stream_generate([1], params)


def test_chat_takes_several_conversations_and_streams_one(llm):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Ho")]
    alone = [llm.chat(chat, TWENTY) for chat in chats]
    together = llm.chat(chats, [replace(TWENTY, n=2), TWENTY])
    assert [c.token_ids for c in together] == [alone[i].token_ids for i in (0, 0, 1)]
    assert len(llm.chat(chats[0], replace(TWENTY, n=2))) == 2
    assert (
        "".join(delta.reasoning for delta in llm.stream_chat(chats[0], TWENTY))
        == alone[0].reasoning
    )
    direct = llm.stream_chat(chats[0], TWENTY, thinking=False)
    assert "".join(delta.text for delta in direct) == llm.chat(chats[0], TWENTY, False).text
    with pytest.raises(UserError, match="conversation 1: message 0"):
        llm.chat([chats[0], [{"content": "no role"}]])


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_call_shows_progress_only_on_a_terminal(terminal, llm, monkeypatch, capsys):
    monkeypatch.setattr(client, "_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    llm.generate([[1], [2]], replace(TWENTY, max_tokens=1))
    assert ("0/2" in capsys.readouterr().err) == terminal


def test_the_settings_are_flags_and_batch_fields(toy_target, tmp_path, capsys):
    entries = [
        {
            "prompt_ids": [1, 2],
            "n": 2,
            "logit_bias": {"9": 100},
            "logprobs": True,
            "top_logprobs": 2,
        },
        {"prompt_ids": [1, 2], "max_tokens": 0, "prompt_logprobs": 1},
    ]
    (tmp_path / "in.json").write_text(json.dumps(entries))
    model = "--model", toy_target, *commands.SMALL
    generate.main([*map(str, model), "--prompts-file", str(tmp_path / "in.json")])
    group, scored = map(json.loads, capsys.readouterr().out.splitlines())
    assert [sample["token_ids"] for sample in group["samples"]] == [[9] * 3] * 2
    assert len(group["samples"][0]["top_logprobs"][0]) == 2 and "token_ids" not in group
    assert [top and len(top) for top in scored["prompt_top_logprobs"]] == [None, 1]
    assert "samples" not in scored

    flags = "--prompt-ids 1,2 --n 2 --logprobs 2 --prompt-logprobs --min-tokens 1 --logit-bias"
    generate.main([*map(str, model), *flags.split(), '{"97": 100}'])
    out, err = capsys.readouterr()
    assert out == "aaa\naaa\n"
    assert err.count("\ntop_logprobs: {") == err.count("prompt_logprobs: - -") == 2

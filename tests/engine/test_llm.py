import json
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams, generate
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine.auto import tuner
from kdtree_jax.engine.delta import NonFiniteLogitsError
from kdtree_jax.errors import UserError
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.runner.buckets import Buckets
from tests.support import commands, drafters, engines, probes, toy
from tests.support.requests import PLAIN, PROMPTS, TWENTY


def test_requests_that_share_slots_and_pages_get_their_own_output(perfect, outputs):
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert len(output) == 20
        toy.assert_greedy(prompt, output)
    limits = [20, 1, 9, 20, 13]
    completions = perfect.generate(PROMPTS, [replace(TWENTY, max_tokens=n) for n in limits])
    assert [c.token_ids for c in completions] == [
        o[:n] for o, n in zip(outputs, limits, strict=True)
    ]
    assert {c.finish_reason for c in completions} == {"length"}


def test_statistics_count_only_emitted_tokens(perfect, outputs):
    stop = SamplingParams(stop_token_ids=[outputs[1][10]], ignore_eos=True)
    assert outputs[1].index(outputs[1][10]) == 10
    stopped, single = perfect.generate([PROMPTS[1]] * 2, [stop, replace(TWENTY, max_tokens=1)])
    assert (stopped.token_ids, stopped.finish_reason) == (outputs[1][:11], "stop")
    assert (stopped.stats.rounds, stopped.stats.acceptance_length) == (2, 5.0)
    assert (single.stats.rounds, single.stats.acceptance_length) == (0, None)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(llm, outputs):
    stop = SamplingParams(stop_token_ids=[outputs[1][10]], ignore_eos=True)
    completions = llm.generate([PROMPTS[1]] * 2, [stop, replace(TWENTY, max_tokens=10)])
    assert completions[0].token_ids == outputs[1][:11]
    assert completions[0].text == completions[1].text


def test_the_models_own_stop_ids_apply_unless_ignored(outputs, tmp_path):
    toy.write_like_kimi(tmp_path, toy.TARGET, toy.target_tensors())
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {outputs[1][10]}}}')
    each = [TWENTY, replace(TWENTY, ignore_eos=False)]
    completions = LLM(tmp_path, **PLAIN).generate([PROMPTS[1]] * 2, each)
    assert [c.token_ids for c in completions] == [outputs[1], outputs[1][:11]]


def test_the_context_ends_the_output(llm):
    prompts = [toy.prompt(toy.CONTEXT - room) for room in (1, 5)]
    for prompt, completion in zip(prompts, llm.generate(prompts, TWENTY), strict=True):
        assert len(prompt + completion.token_ids) == toy.CONTEXT
        assert completion.finish_reason == "length"
        toy.assert_greedy(prompt, completion.token_ids)


def test_prompts_may_be_text_or_ids_and_get_no_template(llm):
    text = "<|im_end|>é"
    as_ids = list(text.encode())
    [bare] = llm.generate(text, TWENTY)
    others = llm.generate([text, as_ids, np.array(as_ids), tuple(as_ids)], TWENTY)
    assert [c.token_ids for c in others] == [bare.token_ids] * 4
    toy.assert_greedy(as_ids, bare.token_ids)
    assert bare.reasoning is None
    assert llm.generate([], TWENTY) == []


def test_chat_keeps_the_reasoning_apart(llm):
    messages = [{"role": "user", "content": "Hi"}]
    prompt = [302, *b"user", 310, *b"Hi", 301, 303, *b"assistant", 310, 312]
    thinking, direct = (llm.chat(messages, TWENTY, thinking=on) for on in (True, False))
    toy.assert_greedy(prompt, thinking.token_ids)
    toy.assert_greedy([*prompt, 313], direct.token_ids)
    assert thinking.reasoning and thinking.text == ""  # it never closed its thought
    assert direct.text and direct.reasoning is None
    with pytest.raises(UserError, match="10,000,002 characters, more than the context"):
        llm.chat([{"role": "system", "content": "x" * 10**7}, *messages])


def test_new_lengths_and_limits_compile_nothing(llm, outputs):
    params = SamplingParams(max_tokens=7, stop_token_ids=[1, 2, 3])
    assert llm.generate([toy.prompt(200), [4]], params)[0].stats.compile_seconds == 0


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([""], None, "prompt 0 is empty"),
        ([[1], []], None, "prompt 1 is empty"),
        ([[1, 320]], None, "from 0 to 319, got 320"),
        ([[-1]], None, "from 0 to 319, got -1"),
        ([[1.5]], None, "got 1.5"),
        ([1, 2], None, "prompt 0 must be a string or a list of token ids"),
        (None, None, "prompts must be a string or a list"),
        ([[1] * 400], None, "400 tokens.*context of 400"),
        (["x" * 10**8], None, "100,000,000 characters, more than the context"),
        (["\udcff"], None, "not valid Unicode"),
        (["a"], [TWENTY] * 2, "1 prompts but 2 SamplingParams"),
        (["a"], {"max_tokens": 1}, "must be a SamplingParams"),
        (["a"], SamplingParams(logit_bias={320: 1}), "logit_bias.*got 320"),
        ([[1] * 401], SamplingParams(max_tokens=0, prompt_logprobs=0), "401 tokens, which is more"),
        (["a"], SamplingParams(stop_token_ids=[320]), "stop_token_ids.*got 320"),
    ],
)
def test_bad_requests_are_refused(llm, prompts, params, message):
    with pytest.raises(UserError, match=message):
        llm.generate(prompts, params)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"temperature": -0.7},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "1"},
        {"top_p": 1.01},
        {"top_p": -0.1},
        {"top_k": -2},
        {"top_k": 0.5},
        {"min_p": 2},
        {"seed": -1},
        {"seed": 2**64},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"n": 0},
        {"presence_penalty": 2.1},
        {"frequency_penalty": -2.1},
        {"repetition_penalty": 0},
        {"min_tokens": 257},
        {"logit_bias": {5: 101}},
        {"logit_bias": {"five": 1}},
        {"logit_bias": {5: 1, "5": 2}},
        {"logit_bias": [5]},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"stop_token_ids": 5},
        {"ignore_eos": "no"},
        {"stop": [""]},
        {"cache_salt": 5},
        {"topp": 1},
    ],
)
def test_bad_sampling_settings_are_named(settings):
    with pytest.raises((UserError, TypeError), match=next(iter(settings))):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    "options",
    [
        {"tree_budget": -1},
        {"tree_budget": 513},
        {"tree_budget": "big"},
        {"draft_topk": 0},
        {"dtype": "float16"},
        {"tensor_parallel_size": 3},
        {"max_model_len": 401},
        {"max_num_seqs": 0},
        {"max_cache_tokens": 99, "max_model_len": 100},
        {"enable_prefix_caching": "no"},
        {"kernel_backend": "triton"},
        {"load_format": "pickle"},
        {"draft_rope_amplitude": float("nan")},
    ],
)
def test_bad_options_are_named(options, toy_target, toy_drafter):
    with pytest.raises(UserError, match=next(iter(options))):
        LLM(toy_target, toy_drafter, **options)


def test_budgets_are_clamped_and_plain_decoding_loads_no_drafter(toy_target, toy_drafter):
    def setup(draft_model=toy_drafter, memory=None, **sizes):
        return EngineConfig.make(Options(toy_target, draft_model, **sizes), memory=memory)

    on_h200 = setup(memory=DeviceMemory.named("h200"), draft_topk=1)
    assert [shape[:2] for shape in on_h200.buckets.shapes] == [(0, 1), (7, 1)]
    assert on_h200.buckets.expert_share == 0  # the toy's experts are too small to be worth it
    kimi = Options(model="preset:kimi-k2.6", draft_model="preset:kimi-k2.6-dflash")
    kimi = replace(kimi, dtype="bfloat16", tensor_parallel_size=8)
    auto, fixed = (
        EngineConfig.make(
            replace(kimi, tree_budget=budget), memory=DeviceMemory.named("h200")
        ).buckets
        for budget in ("auto", 7)
    )
    assert [shape.budget for shape in auto.shapes] == [0, 7, 15]
    assert (auto.expert_share, fixed.expert_share) == (8 / 384, 0)
    assert setup(tree_budget=15).shape[:2] == (15, 15)
    assert setup(tree_budget=100, draft_topk=1).shape[:2] == (7, 1)
    assert setup(tree_budget=512).shape[:2] == (512, 64)
    assert setup("no/such/folder", tree_budget=0).blueprint.drafter is None
    assert setup().blueprint.target.runtime.shards == min(8, jax.device_count())


def test_auto_changes_no_output_and_drafts_from_a_current_context(scripted_llm, outputs):
    """Its first rounds try both budgets, whatever the clock says."""

    def drafter_cache(llm):
        assert llm.generate([PROMPTS[1]], TWENTY)[0].token_ids == outputs[1]
        return engines.when_idle(llm, lambda loop: np.array(loop.runner.state.caches.drafter))

    auto, fixed = scripted_llm(outputs, tree_budget="auto"), scripted_llm(outputs)
    np.testing.assert_allclose(drafter_cache(auto), drafter_cache(fixed), atol=1e-4, rtol=0)
    accepted = [llm._client.engine.loop.counters.accepted_drafts for llm in (auto, fixed)]
    assert 0 < accepted[0] < accepted[1]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        [completion] = auto.generate([prompt], TWENTY)
        assert (completion.token_ids, completion.stats.compile_seconds) == (output, 0)


def test_auto_goes_by_the_slow_rows_once_nobody_waits(scripted_llm, outputs, monkeypatch):
    calls, pacing_rows = [], tuner.pacing_rows

    def spy(left, others_wait):
        paced = pacing_rows(left, others_wait=others_wait)
        calls.append((list(left.values()), others_wait, [left[slot] for slot in paced]))
        return paced

    monkeypatch.setattr(tuner, "pacing_rows", spy)
    auto, params = scripted_llm(outputs, tree_budget="auto"), replace(TWENTY, max_tokens=12)
    auto.generate(PROMPTS[:2], [TWENTY, params])
    assert calls[0] == ([20, 12], False, [20])
    calls.clear()
    auto.generate([*PROMPTS[:2], PROMPTS[4]], [TWENTY, params, params])
    assert calls[0] == ([20, 12], True, [12, 20])


def test_prices_cut_each_rows_tree_and_change_no_token(scripted_llm, outputs, monkeypatch):
    """The scripted chain's probabilities are 0.99, 0.98, 0.97 and so on."""
    make = Buckets.make
    monkeypatch.setattr(Buckets, "make", lambda *a, **k: replace(make(*a, **k), expert_share=0.25))
    llm, learnt = scripted_llm(outputs, tree_budget="auto"), []
    monkeypatch.setattr(tuner.Tuner, "learn", lambda *a: learnt.append(a[4]))
    for prices, nodes in ((0.975, 2), [3, 1]), ((0, 0.955), [8, 5]):

        def choose(_, workload, offered, left, others_wait, prices=prices):
            return tuner.TreeChoice(7, [[price] * 8 for price in prices[: len(left)]])

        learnt.clear()
        monkeypatch.setattr(tuner.Tuner, "choose", choose)
        completions = llm.generate(PROMPTS[:2], TWENTY)
        assert [completion.token_ids for completion in completions] == outputs[:2]
        assert learnt[0].nodes.tolist() == (learnt[0].paths >= 0).sum(-1).tolist() == nodes
        promised = [np.exp(-0.01 * np.arange(count)).sum() for count in nodes]
        np.testing.assert_allclose(learnt[0].promised, promised, rtol=1e-5)
    assert completions[0].stats.compile_seconds == 0


def test_acceptance_stuck_at_one_gets_a_warning(scripted_llm, outputs, perfect):
    untrained = scripted_llm(outputs, ranks=(100,) * drafters.DEPTH)
    with pytest.warns(UserWarning, match="stuck at 1.0"):
        untrained.generate(PROMPTS[:1], TWENTY)
    with warnings.catch_warnings(action="error"):
        perfect.generate(PROMPTS * 3, TWENTY)


def test_nan_logits_name_their_prompt_and_lose_no_other_result(outputs, poisoned_target):
    llm = LLM(poisoned_target, **PLAIN)
    with pytest.raises(NonFiniteLogitsError, match=r"prompt 1: .* position 69") as error:
        llm.generate([PROMPTS[0], PROMPTS[1], PROMPTS[0]], TWENTY)
    assert [c and c.token_ids for c in error.value.completions] == [outputs[0], None, outputs[0]]
    # This one shares a prefill pass with a sound prompt.
    with pytest.raises(NonFiniteLogitsError, match=r"prompt 0: .* position 50") as error:
        llm.generate([[outputs[1][4]] * 50, PROMPTS[0]], TWENTY)
    assert error.value.completions[1].token_ids == outputs[0]
    # The pages that those requests freed hold NaN now.
    assert llm.generate([PROMPTS[0]], TWENTY)[0].token_ids == outputs[0]
    with pytest.raises(UserError, match="no tokenizer"):
        llm.generate("text")


def test_a_batch_file_records_a_failed_entry_and_goes_on(outputs, poisoned_target, tmp_path):
    entries = [{"id": row, "prompt_ids": PROMPTS[row]} for row in (1, 0)]
    (tmp_path / "in.json").write_text(json.dumps(entries))
    files = "--prompts-file", tmp_path / "in.json", "--output", tmp_path / "out.jsonl"
    flags = "--model", poisoned_target, *commands.SMALL, "--max-tokens", 20, "--ignore-eos", *files
    for resume in [], ["--resume"]:
        assert generate.main([*map(str, flags), *resume]) == 1
        failed, sound = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert list(failed) == ["format_version", "index", "id", "request_hash", "model", "error"]
        assert (failed["id"], "position 69" in failed["error"]) == (1, True)
        assert sound["token_ids"] == outputs[0]


def test_a_nan_in_a_rejected_draft_fails_nothing(scripted_llm, outputs, weights):
    """The drafter proposes the id before the right one. Only one such id is poisoned."""
    poison = outputs[1][6] - 1
    assert poison not in PROMPTS[1] + outputs[1]
    table = "target.embed_tokens.weight"
    poisoned = probes.edited(weights, table, lambda rows: rows[poison].fill(np.nan))
    llm = scripted_llm(outputs, weights=poisoned, ranks=(1,) * drafters.DEPTH)
    assert llm.generate([PROMPTS[1]], TWENTY)[0].token_ids == outputs[1]


def test_max_model_len_follows_the_pool_down(toy_target):
    plan = EngineConfig.make(Options(model=toy_target, max_cache_tokens=130)).plan
    assert (plan.max_model_len, plan.pages) == (130, 3)

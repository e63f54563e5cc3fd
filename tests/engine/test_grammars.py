"""Constrained decoding through `LLM`, on the toy model, whose tokens are bytes."""

import json
import re
import threading
from concurrent.futures import wait
from dataclasses import replace
from itertools import count, product

import jax
import jsonschema
import numpy as np
import pytest

from kdtree_jax import SamplingParams, prefill
from kdtree_jax.client.call import Call
from kdtree_jax.engine import grammar_masks, grammar_queue
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.runner.round_steps import CommitStep
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.grammar import Grammar, GrammarError
from kdtree_jax.text.grammar.matcher import Matcher
from tests.support import engines, toy
from tests.support.requests import PROMPTS, TWENTY

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 22, 333]}, "s": {"type": "string", "maxLength": 6}},
    "required": ["n", "s"],
    "additionalProperties": False,
}
WORDS = r"[a-m]{3}(-[n-z]{2,4}){12}"
SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 3}
EACH = [
    SamplingParams(json_schema=SCHEMA),
    SamplingParams(regex=WORDS, **SEEDED),
    SamplingParams(regex=WORDS, frequency_penalty=1.5, min_tokens=70),
    SamplingParams(regex=WORDS, logprobs=True),
    TWENTY,
]


def count_of(kind, steps):
    return sum(isinstance(step, kind) for step in steps)


def ids(completions):
    return [completion.token_ids for completion in completions]


@pytest.fixture(scope="module")
def plain(llm):
    """Each alone, without a tree."""
    return [llm.generate([prompt], each)[0] for prompt, each in zip(PROMPTS, EACH, strict=True)]


@pytest.fixture(scope="module")
def knowing(scripted_llm, plain):
    """Its drafter offers the right token as its second choice, among forbidden siblings."""
    log_probs = np.broadcast_to(
        np.float32([-0.7, -0.7, *[-9] * 62]), (toy.DRAFTER["block_size"] - 1, 64)
    )
    proposals = {"ranks": (1,) * len(log_probs), "log_probs": log_probs}
    knowing = scripted_llm(ids(plain), **proposals)
    # One batch serves all, which saves compiling.
    knowing._client.engine.loop._batches.choose = lambda *_, **__: Batch(2, Mode.FULL)
    return knowing


def test_answers_fit_and_end_with_a_stop_token(plain, outputs):
    jsonschema.validate(json.loads(plain[0].text), SCHEMA)
    assert all(re.fullmatch(WORDS, each.text) for each in plain[1:4])
    assert all(each.finish_reason == "stop" for each in plain[:4])
    assert plain[4].token_ids == outputs[4]


def test_a_token_is_the_best_allowed_one_and_its_logprob_is_from_before_the_mask(llm):
    [out] = llm.generate([PROMPTS[0]], SamplingParams(regex="[a-z]{12}", logprobs=True))
    logits = toy.reference_logits(PROMPTS[0] + out.token_ids)[len(PROMPTS[0]) - 1 : -1]
    assert out.token_ids[:-1] == list(ord("a") + logits[:-1, ord("a") : ord("z") + 1].argmax(1))
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(13), out.token_ids]
    np.testing.assert_allclose(out.logprobs, expected, atol=1e-4)


def test_a_tree_in_a_mixed_batch_gives_the_plain_tokens(knowing, plain):
    completions = knowing.generate(PROMPTS, EACH)
    assert ids(completions) == ids(plain)
    assert all(each.stats.acceptance_length > 1.8 for each in completions[:4])
    engines.assert_nothing_is_left(knowing)


def test_samples_keep_their_tokens_through_preemption_and_the_prefix_cache(knowing, llm):
    prompts = [toy.prompt(180, seed) for seed in (7, 8)]
    params = SamplingParams(regex="[a-z]{90}", **SEEDED)
    solo = [llm.generate([p], replace(params, seed=seed))[0] for p in prompts for seed in (3, 4)]
    together = knowing.generate(prompts, params)
    assert ids(together) == ids(solo[::2])
    assert any(each.stats.preemptions for each in together)
    samples = knowing.generate(prompts[1:], replace(params, n=2))
    assert ids(samples) == ids(solo[2:])
    assert samples[1].stats.cached_tokens


def test_free_text_is_left_alone_until_a_marker(knowing, outputs):
    text, marker = outputs[4][:12], outputs[4][12]
    assert marker not in text
    grammar = Grammar(f'start: <[{marker}]> "ab"', starts_free=True, steering=[marker])
    [out] = knowing._client.complete([Request(PROMPTS[4], SamplingParams(), grammar=grammar)])
    assert out.token_ids[:-1] == [*text, marker, *b"ab"]


def test_a_grammar_runs_the_same_programs_as_any_other_request(llm, plain):
    def programs(params):
        with engines.recorded_steps(llm) as steps:
            llm.generate(PROMPTS[:1], params)
        return set(steps)

    assert programs(EACH[0]) == programs(TWENTY)


def test_auto_chooses_budgets_under_a_grammar(scripted_llm, plain):
    """Its first rounds try both budgets, whatever the clock says."""
    auto = scripted_llm(ids(plain), tree_budget="auto")
    [completion] = auto.generate(PROMPTS[:1], EACH[0])
    assert completion.token_ids == plain[0].token_ids
    assert 0 < completion.stats.plain_rounds < completion.stats.rounds


def test_rounds_keep_their_buffers(knowing):
    """A CUDA graph is recorded again whenever an address changes."""

    def addresses(loop):
        return [a.unsafe_buffer_pointer() for a in jax.tree.leaves(loop.runner._handovers)]

    seen = []
    for tokens in 3, 4:
        knowing.generate(PROMPTS[:1], replace(EACH[0], max_tokens=tokens))
        seen.append(engines.when_idle(knowing, addresses))
    assert seen[0] == seen[1] != []


def test_slow_masks_cost_only_their_own_row_and_change_no_token(knowing, plain, monkeypatch):
    ticks = count()
    monkeypatch.setattr(grammar_masks.time, "thread_time", lambda: next(ticks) * 0.02)
    with engines.recorded_steps(knowing) as steps:
        slow, free = knowing.generate(PROMPTS[:2], [EACH[0], replace(TWENTY, max_tokens=60)])
    assert slow.token_ids == plain[0].token_ids
    sent = count_of(CommitStep, steps)
    assert slow.stats.rounds < sent - free.stats.rounds // 2  # it sat out most of their rounds


def test_a_slow_compile_holds_up_nobody_and_can_be_dropped(llm, outputs, monkeypatch):
    started, go = threading.Event(), threading.Event()

    def slow_matcher(*arguments):
        started.set()
        go.wait(60)
        return Matcher(*arguments)

    monkeypatch.setattr(grammar_queue, "Matcher", slow_matcher)
    call = Call(llm._client.engine, lambda _: None)
    call.submit([llm._config.inputs.request(PROMPTS[0], EACH[0])] * 2)
    assert started.wait(60)
    assert ids(llm.generate(PROMPTS[:1], TWENTY)) == outputs[:1]
    call.close()
    engines.assert_nothing_is_left(llm)
    go.set()


def test_a_grammar_that_fails_to_build_ends_only_its_request(knowing, plain, monkeypatch):
    def matcher(compiler, grammar, *settings):
        if "starved" in grammar.lark:
            raise MemoryError
        return Matcher(compiler, grammar, *settings)

    monkeypatch.setattr(grammar_queue, "Matcher", matcher)
    sound = knowing._config.inputs.request(PROMPTS[1], EACH[1])
    broken = [sound._replace(grammar=Grammar(f"start: {rule}")) for rule in ("starved", "missing")]
    *failed, completion = knowing._client.results([*broken, sound])
    assert [type(error) for error in failed] == [GrammarError] * 2
    assert "MemoryError" in str(failed[0]) and "missing" in str(failed[1])
    assert completion.token_ids == plain[1].token_ids
    engines.assert_nothing_is_left(knowing)


def test_matchers_are_built_only_a_little_ahead_of_the_slots(monkeypatch):
    monkeypatch.setattr(grammar_queue, "Matcher", lambda *_: "matcher")
    queue = grammar_queue.GrammarQueue("compiler", slots=2, decide=lambda choose: choose())
    for caller, index in product(range(3), range(50)):
        queue.add(Sequence.of(caller, index, [1], TWENTY, context=9), Grammar(""))

    def built_beside(waiting):
        queue.start_compiling(waiting)
        wait(queue._compiling.values())
        built = [sequence for sequence, _ in queue.finished(idle=False)]
        for sequence in built:
            queue.remove(sequence)
        return built

    waiting = built_beside([])
    assert [sequence.caller for sequence in waiting] == [0, 0, 1, 1]
    assert built_beside(waiting) == []
    assert [(each.caller, each.index) for each in built_beside(waiting[1:])] == [(0, 2)]


@pytest.mark.parametrize("length", [0, 5])
def test_a_matcher_that_fails_ends_only_its_request(knowing, plain, monkeypatch, length):
    extend = Matcher.extend

    def ruin(matcher, token_ids):
        extend(matcher, token_ids)
        if matcher._min_tokens and matcher.length >= length:
            matcher._parser.consume([0])

    monkeypatch.setattr(Matcher, "extend", ruin)
    with pytest.raises(RuntimeError, match="prompt 1: the grammar failed") as caught:
        knowing.generate(PROMPTS[1:3], EACH[1:3])
    assert isinstance(caught.value.__cause__, GrammarError)
    assert caught.value.completions[0].token_ids == plain[1].token_ids
    engines.assert_nothing_is_left(knowing)


@pytest.mark.parametrize(("name", "value"), [("json_schema", {}), ("regex", "a")])
def test_the_pure_functions_refuse_a_grammar_by_name(weights, name, value):
    with pytest.raises(UserError, match=f"{name} is not for the pure functions"):
        prefill(weights, *toy.padded([[1]]), SamplingParams(**{name: value}), max_model_len=8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {"enum": {1}}}, "json_schema is not JSON"),
        ({"regex": ""}, "regex must be a non-empty string"),
        ({"regex": "a", "json_schema": {}}, "cannot both be set"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos would run past"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        SamplingParams(**settings)

"""Which programs a step runs, and when they are compiled."""

from dataclasses import replace
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine import batching, loop
from kdtree_jax.engine.in_flight import Pipeline, rounds_ahead
from kdtree_jax.options import Options
from kdtree_jax.runner import buckets, packing
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.runner.prompt_steps import PrefillStep
from kdtree_jax.runner.round_steps import ChooseStep, VerifyStep
from tests.support import draws, engines, toy
from tests.support.requests import PLAIN, PROMPTS, TWENTY

MIXED = [TWENTY, replace(TWENTY, max_tokens=5, temperature=1, seed=0)]


def batches_of(llm, prompts, params):
    """The batches that its rounds went through, and the time that it compiled."""
    with engines.recorded_steps(llm) as steps:
        completions = llm.generate(prompts, params)
    rounds = (Batch(step.size.rows, step.mode) for step in steps if isinstance(step, ChooseStep))
    return [batch for batch, _ in groupby(rounds)], max(
        c.stats.compile_seconds for c in completions
    )


def test_after_a_warm_up_a_batch_shrinks_drops_the_sampler_and_compiles_nothing(toy_target, capsys):
    llm = LLM(toy_target, **PLAIN)
    llm.warm_up()
    assert "Compiling: 100%" in capsys.readouterr().err
    batches, seconds = batches_of(llm, [[1], [2]], MIXED)
    assert (batches[0], batches[-1], seconds) == (Batch(2, Mode.SAMPLED), Batch(1, Mode.GREEDY), 0)
    [constrained] = llm.generate([[1]], SamplingParams(regex="[a-z]{3}", logprobs=2))
    assert constrained.stats.compile_seconds == 0


def test_without_one_it_shrinks_only_once_that_is_worth_a_compile(toy_target, monkeypatch):
    llm = LLM(toy_target, **PLAIN)
    monkeypatch.setattr(batching, "_LEAST_PATIENCE_SECONDS", float("inf"))
    assert batches_of(llm, [[1], [2]], MIXED)[0] == [Batch(2, Mode.SAMPLED)]
    monkeypatch.setattr(batching, "_LEAST_PATIENCE_SECONDS", 0)
    llm._client.engine.loop.runner.last_compile_seconds = 0
    assert batches_of(llm, [[1], [2]], MIXED)[0] == [Batch(2, Mode.SAMPLED), Batch(1, Mode.GREEDY)]


def test_between_gpus_the_thresholds_run_only_while_a_row_truncates(toy_target, monkeypatch):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    monkeypatch.setattr(buckets, "FEW_MODES", tuple(Mode))
    llm = LLM(toy_target, **PLAIN | {"tensor_parallel_size": 2})
    runner = engines.when_idle(llm, lambda loop: loop.runner)
    both = [Batch(2, Mode.SAMPLED), Batch(2, Mode.UNTRUNCATED)]
    engines.when_idle(llm, lambda _: runner.prepare(both))
    monkeypatch.setattr(batching, "_LEAST_PATIENCE_SECONDS", float("inf"))
    whole = replace(TWENTY, temperature=2, min_p=0.01, seed=0, logprobs=True)
    for truncation in {"top_p": 0.5}, {"top_k": 2}:
        params = [whole, replace(whole, max_tokens=5, **truncation)]
        assert batches_of(llm, [[1], [2]], params)[0] == both
        for prompt, each, out in zip([1, 2], params, llm.generate([[1], [2]], params), strict=True):
            draws.assert_sampled([prompt], out.token_ids, each, out.logprobs)
    [size] = runner.buckets.round_sizes_for(2)
    programs = (runner.programs.compiled[ChooseStep(size, batch.mode)] for batch in both)
    with_thresholds, without = (program.as_text().count("all-reduce(") for program in programs)
    assert with_thresholds - without == 8


def test_a_plain_round_that_is_padded_past_its_batch_gives_the_same_tokens(toy_target, outputs):
    config = EngineConfig.make(Options(toy_target, **PLAIN | {"max_num_seqs": 4}))
    client = EngineClient(replace(config, buckets=replace(config.buckets, token_tile=8)))
    completions = client.complete([config.inputs.request(p, TWENTY) for p in PROMPTS[:2]])
    assert [each.token_ids for each in completions] == outputs[:2]
    steps = client.engine.loop.runner.programs.compiled
    assert {step.size.rows for step in steps if isinstance(step, VerifyStep)} == {4}


def test_prompts_share_the_smallest_pass_that_holds_them(toy_target, outputs, monkeypatch):
    monkeypatch.setattr(buckets, "CPU_PREFILL_SIZES", (128, 320))
    llm = LLM(toy_target, **PLAIN)
    llm.generate([[1], [2]], TWENTY)  # on a GPU, compiling also runs each pass
    with engines.recorded_steps(llm) as steps:
        completions = llm.generate(PROMPTS[2:4], TWENTY) + llm.generate(PROMPTS[:2], TWENTY)
    assert [step.tiles for step in steps if isinstance(step, PrefillStep)] == [5, 5, 2]
    assert [each.token_ids for each in completions] == outputs[2:4] + outputs[:2]


def test_a_stream_gets_a_round_after_every_pass_of_a_long_prompt(llm):
    llm.generate([[1], [2]], TWENTY)  # on a GPU, compiling also runs each program
    with engines.recorded_steps(llm) as steps:
        llm.generate([[1], toy.prompt(390, seed=390)], TWENTY)
    kinds = [type(step) for step in steps if isinstance(step, PrefillStep | VerifyStep)]
    assert kinds[:9] == [PrefillStep, VerifyStep] * 4 + [VerifyStep]


@pytest.mark.parametrize(
    ("on_gpu", "order"),
    [
        (False, "round read round read round read read"),
        (True, "round read round round read read read"),
    ],
)
def test_a_round_is_sent_before_the_last_is_read_but_none_past_the_limit(
    llm, on_gpu, order, monkeypatch
):
    """The first read is the prefill's. On a GPU, a lone request has two rounds ahead."""
    four = replace(TWENTY, max_tokens=4)
    llm.generate([[1]], four)  # on a GPU, compiling also runs each program
    monkeypatch.setattr(loop, "rounds_ahead", lambda nodes, **_: rounds_ahead(nodes, on_gpu=on_gpu))
    collect = Pipeline.collect
    with engines.recorded_steps(llm) as events:
        monkeypatch.setattr(Pipeline, "collect", lambda *a: events.append(0) or collect(*a))
        llm.generate([[1]], four)
    names = [type(event).__name__.removesuffix("Step") if event else "read" for event in events]
    assert names == ["Prefill", "Start", *order.replace("round", "Verify Choose Commit").split()]


@pytest.mark.parametrize(
    ("max_num_seqs", "sizes"), [(1, [1]), (6, [1, 2, 4, 6]), (32, [1, 2, 4, 8, 16, 32])]
)
def test_batch_sizes_are_powers_of_two_up_to_the_slots(max_num_seqs, sizes):
    assert buckets.Buckets((), (2,), max_num_seqs).batch_sizes == sizes


def test_packed_inputs_come_back_whole_and_each_starts_where_mosaic_needs_it():
    inputs = np.full(32, 7, np.int32), np.float32([[0.5, -2]]), np.array([True, False])
    packed = packing.pack(inputs)
    assert [packed[start] for start in (0, 64, 128)] == [7, np.float32(0.5).view(np.int32), 1]
    unpacked = packing.Packing.of(inputs).unpack(jnp.asarray(packed))
    assert [array.tolist() for array in unpacked] == [array.tolist() for array in inputs]

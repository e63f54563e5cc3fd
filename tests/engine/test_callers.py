"""Several callers of one engine, and the end of its thread."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from kdtree_jax import LLM, load_tokenizer
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.round_steps import VerifyStep
from tests.support import engines
from tests.support.requests import PLAIN, PROMPTS, TWENTY

LONG = replace(TWENTY, max_tokens=300)


def test_threads_share_an_engine(perfect, outputs):
    with ThreadPoolExecutor(5) as pool:
        results = pool.map(lambda prompt: perfect.generate([prompt], TWENTY)[0].token_ids, PROMPTS)
        assert list(results) == outputs


def test_a_short_request_does_not_wait_for_another_callers_long_ones(llm, outputs):
    inbox = llm._client.engine.inbox
    with ThreadPoolExecutor(2) as pool:
        with engines.held_after(3) as held:
            crowd = pool.submit(llm.generate, [[1], [2], [3]], replace(TWENTY, max_tokens=60))
            assert held.wait(60)
            with engines.arrival(inbox):
                short = pool.submit(llm.generate, [PROMPTS[0]], replace(TWENTY, max_tokens=2))
        assert short.result()[0].token_ids == outputs[0][:2]
        assert [each.stats.preemptions for each in crowd.result()] == [0, 1, 0]


def test_an_abandoned_stream_leaves_nothing_behind(llm):
    with engines.recorded_steps(llm) as steps:
        with engines.held_after(4):
            stream = llm.stream_generate(PROMPTS[0], LONG)
            next(stream)
            del stream
        engines.assert_nothing_is_left(llm)
    assert sum(isinstance(step, VerifyStep) for step in steps) < 8


def test_the_engine_does_not_wait_for_a_reader(llm, outputs, toy_target):
    stream = llm.stream_generate(PROMPTS[1], TWENTY)
    first = next(stream)
    engines.assert_nothing_is_left(llm)
    assert first + "".join(stream) == load_tokenizer(toy_target).decode(outputs[1])


def test_an_interrupt_ends_only_its_own_call(llm):
    def interrupt(*_):
        raise KeyboardInterrupt

    [expected] = llm.generate([PROMPTS[0]], LONG)
    bystander = llm.stream_generate(PROMPTS[0], LONG)
    first = next(bystander)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputProcessor, "add", interrupt)
        llm.generate([PROMPTS[1]], LONG)
    assert first + "".join(bystander) == expected.text
    engines.assert_nothing_is_left(llm)


def test_a_failed_step_spares_the_requests_that_were_waiting(llm, outputs, monkeypatch):
    open_round, failures = ModelRunner.open_round, [MemoryError("no room")]

    def fail_once(runner, *arguments):
        if failures:
            jax.tree.map(lambda array: array.delete(), runner.state)  # as donation would
            raise failures.pop()
        return open_round(runner, *arguments)

    monkeypatch.setattr(ModelRunner, "open_round", fail_once)
    with pytest.raises(RuntimeError, match=r"prompt 0: no room \(1 more failed too\)") as error:
        llm.generate(PROMPTS, TWENTY)
    finished = [each and each.token_ids for each in error.value.completions]
    assert finished == [None, None, *outputs[2:]]


def test_closing_ends_open_streams_and_frees_the_cache(toy_target):
    with LLM(toy_target, **PLAIN) as llm:
        engine = llm._client.engine
        with engines.held_after(4):
            stream = llm.stream_generate(PROMPTS[0], LONG)
            next(stream)
            closer = threading.Thread(target=llm.close)
            closer.start()
            while not engine._closing:
                closer.join(0.01)
    with pytest.raises(RuntimeError, match="the engine is closed"):
        list(stream)
    with pytest.raises(RuntimeError, match="the engine is closed"):
        llm.generate([[1]])
    assert not engine._thread.is_alive() and not hasattr(engine.loop.runner, "state")


def test_closing_waits_for_a_step_that_nobody_will_read(toy_target):
    """Its report could otherwise reach the host while Python exits, which aborts the process."""
    slow_step = jax.jit(lambda x: jax.lax.fori_loop(0, 400, lambda _, x: jnp.tanh(x @ x), x))
    with LLM(toy_target, **PLAIN) as llm:
        runner = llm._client.engine.loop.runner
        written = slow_step(jnp.ones((512, 512)))
        runner.state = runner.state, written
    assert written.is_ready()


def test_dropping_an_llm_ends_its_thread_but_not_under_a_stream(toy_target, outputs):
    llm = LLM(toy_target, **PLAIN)
    thread, stream = llm._client.engine._thread, llm.stream_generate(PROMPTS[0], TWENTY)
    del llm
    gc.collect()
    assert "".join(stream) == load_tokenizer(toy_target).decode(outputs[0])
    del stream
    thread.join(60)
    assert not thread.is_alive()

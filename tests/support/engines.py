"""Looks inside an `LLM`'s engine."""

import threading
from contextlib import contextmanager

import pytest

from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.runner.buckets import Buckets
from kdtree_jax.runner.model_runner import ModelRunner


def when_idle(llm, look):
    """`look(loop)`, once all earlier requests have ended."""
    return llm._client.engine.run_when_idle("test", look)


def assert_nothing_is_left(llm):
    def look(loop):
        pool = loop.scheduler.pool
        return pool.size - pool.free, loop.scheduler.running, loop.ledger.unfinished

    assert when_idle(llm, look) == (0, [], {})


def prefill_tokens(llm):
    return when_idle(llm, lambda loop: loop.counters.prefill_tokens)


@contextmanager
def recorded_steps(llm):
    """The steps that its engine sends meanwhile. Another may still be ending an earlier test's."""
    runner = when_idle(llm, lambda loop: loop.runner)
    steps = []

    def run(step, *rest):
        steps.append(step)
        return ModelRunner.run(runner, step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(runner), "run", run)
        yield steps


@contextmanager
def mixing():
    """Engines that are made meanwhile mix passes, as only large models on GPUs otherwise do."""
    make = Buckets.make
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Buckets, "make", lambda *a, **k: make(*a, **k).with_riders())
        yield


@contextmanager
def counted_riders():
    """How many streams rode along in each prefill pass."""
    counts, prefill = [], ModelRunner.prefill

    def counting(runner, tiles, image_rows, riders):
        counts.append(len(riders))
        return prefill(runner, tiles, image_rows, riders)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelRunner, "prefill", counting)
        yield counts


@contextmanager
def held_after(steps):
    """Holds engines after so many steps. Yields an event that is set once one is held."""
    held, go, step, left = threading.Event(), threading.Event(), EngineLoop.step, [steps]

    def gated(loop):
        if not loop.idle:
            left[0] -= 1
        if left[0] < 0:
            held.set()
            go.wait(60)
        step(loop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineLoop, "step", gated)
        try:
            yield held
        finally:
            go.set()


@contextmanager
def arrival(inbox):
    """Waits at its end until something has been put into the inbox."""
    arrived, put = threading.Event(), inbox.put
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inbox, "put", lambda command: put(command) or arrived.set())
        yield
        assert arrived.wait(60)

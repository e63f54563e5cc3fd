"""How hosts wait for each other, on a stand-in for JAX's store."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.engine import commands
from kdtree_jax.hosts.agreement import Hosts
from kdtree_jax.hosts.job import Job
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.runner.prompt_steps import ScoreStep
from kdtree_jax.text.grammar.grammar import Grammar
from tests.support import engines


class Store(dict):
    """Like the real one, it remembers each blocking read that timed out."""

    def __init__(self):
        self.abandoned_reads = Counter()

    def key_value_set(self, key, value):
        self[key] = value

    def blocking_key_value_get(self, key, milliseconds):
        if key not in self:
            self.abandoned_reads[key] += 1
            raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED")
        return self[key]

    def key_value_try_get(self, key):
        if key not in self:
            raise jax.errors.JaxRuntimeError("NOT_FOUND")
        return self[key]


@pytest.fixture
def pair():
    store, both = Store(), [Hosts(), Hosts()]
    for process, hosts in enumerate(both):
        hosts.job = object.__new__(Job)
        vars(hosts.job).update(process=process, processes=2, _store=store)
    return both


def test_a_long_wait_leaves_one_read_in_the_store(pair):
    leader, follower = (hosts.job for hosts in pair)
    polls = iter(range(50))

    def while_waiting():
        if next(polls, None) is None:
            leader.put("late", "at last")

    assert follower.get("late", while_waiting) == "at last"
    assert follower._store.abandoned_reads.total() == 1


def test_a_host_waits_at_a_meeting_for_the_other(pair):
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(pair[0].meet, lambda: None)
        assert not wait([early], 0.1).done
        pair[1].meet(lambda: None)
        early.result(60)


def test_hosts_meet_after_compiling_and_before_anything_runs(llm, monkeypatch):
    runner = engines.when_idle(llm, lambda loop: loop.runner)
    step = ScoreStep(1)
    seen = []
    with engines.recorded_steps(llm) as ran:

        def meet():
            seen.append((step in runner.programs.compiled, list(ran)))

        monkeypatch.setattr(runner, "wait_for_hosts", meet)
        engines.when_idle(llm, lambda _: runner.compile([step]))
    assert seen == [(True, [])]


def test_a_prompt_travels_once_for_all_its_samples():
    long_prompt = list(range(10_000))
    grammar = Grammar('start: "a"')
    image = PromptImage("digest", rows=2, columns=3, start=5, load=bytes)
    samples = [(long_prompt, SamplingParams(seed=seed), grammar, ()) for seed in range(8)]
    submit = commands.Submit(3, 0, [*samples, ([1], SamplingParams(), None, (image,))])
    text = json.dumps(commands.to_json([submit]))
    assert len(text) < 2 * len(json.dumps(long_prompt))
    [received] = commands.from_json(json.loads(text))
    assert [each[:2] for each in received.requests] == [each[:2] for each in submit.requests]
    grammars = [each and each.lark for _, _, each, _ in received.requests]
    assert grammars == [grammar.lark] * 8 + [None]
    assert [images for *_, images in received.requests] == [()] * 8 + [(image,)]

"""What a costly grammar may take, in the worker processes and then in its masks."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar import library, limits, parser, workers
from kdtree_jax.text.grammar.grammar import GrammarError
from kdtree_jax.text.grammar.job import Job, SchemaRule
from kdtree_jax.text.grammar.workers import write_in_worker


def job_for(schema):
    return Job("start: value", [SchemaRule("value", schema, "the schema")])


def chain(length):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return job_for({"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"})


SMALL = job_for({"type": "null"})
SLOW = job_for({"pattern": "((?=a)|(?=b))" * 40})  # each group doubles the work


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(workers, "_pools", {})
    yield workers._own_pool()
    for each in workers._pools.values():
        each.stop_idle_workers()


@pytest.mark.parametrize(
    ("job", "limit", "message"),
    [
        (SLOW, {"CPU_SECONDS": 0.1}, "more than 0.1 s of CPU time"),
        (SLOW, {"WALL_SECONDS": 0.1}, "if the machine was busy"),
        (Job("start: content", regex=r"\w" * 100_000), {}, "more than 256 MiB"),
        (chain(1200), {}, "nest too deeply"),  # it overflows llguidance's stack
    ],
)
def test_a_job_past_a_limit_is_refused_and_the_next_is_served(monkeypatch, job, limit, message):
    with monkeypatch.context() as patch:
        for name, value in limit.items():
            patch.setattr(limits, name, value)
        with pytest.raises(UserError, match=message):
            write_in_worker(job)
    assert write_in_worker(chain(300))


def test_results_and_refusals_are_remembered_by_content(monkeypatch):
    written = write_in_worker(SMALL)
    with pytest.raises(UserError, match="no value fits"):
        write_in_worker(job_for({"enum": []}))
    monkeypatch.delattr(workers._Pool, "_run")
    assert write_in_worker(job_for({"type": "null"})) is written
    with pytest.raises(UserError, match="no value fits"):
        write_in_worker(job_for({"enum": []}))


def test_the_cache_forgets_what_was_used_longest_ago(monkeypatch, pool):
    monkeypatch.setattr(workers, "_CACHE_CHARACTERS", 2.5 * workers._size(write_in_worker(SMALL)))
    for job in job_for({"const": 1}), SMALL, job_for({"const": 2}):
        write_in_worker(job)
    assert len(pool._outcomes) == 2
    monkeypatch.delattr(workers._Pool, "_run")
    assert write_in_worker(SMALL)


def test_a_quick_job_passes_a_slow_one_whose_worker_ends_with_its_parents_pipe(monkeypatch, pool):
    monkeypatch.setattr(limits, "CPU_SECONDS", 60)
    monkeypatch.setattr(limits, "WALL_SECONDS", 60)
    write_in_worker(SMALL)
    process = pool._idle[0]._process
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(write_in_worker, SLOW)
        while pool._idle or psutil.Process(process.pid).num_threads() < 2:
            time.sleep(0.01)
        assert write_in_worker(job_for({"const": 1})) and not slow.done()
        process.stdin.close()  # as the parent's death does
        with pytest.raises(RuntimeError, match="ended with status 0"):
            slow.result()


def test_a_worker_loads_no_array_library_and_is_replaced_if_it_was_killed(pool):
    write_in_worker(job_for({"pattern": r"\p{L}"}))
    process = pool._idle[0]._process
    loaded = Path(f"/proc/{process.pid}/maps").read_text()
    assert "llguidance" in loaded and "jaxlib" not in loaded and "numpy" not in loaded
    process.kill()
    process.wait()
    assert write_in_worker(SMALL)


def test_a_forked_child_gets_workers_of_its_own(monkeypatch, pool):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert workers._own_pool() is not pool


def test_a_regex_whose_lexer_keeps_growing_ends_its_output(monkeypatch):
    monkeypatch.setattr(parser, "OUTPUT_FUEL", 100_000)
    growing = parser.Parser(library.byte_matcher("start: /(a|b)*a(a|b){3000}/"))
    rng = random.Random(0)
    with pytest.raises(GrammarError, match="outgrew their limit on memory"):
        for _ in range(2000):
            growing.mask()
            growing.consume([rng.choice(b"ab")])

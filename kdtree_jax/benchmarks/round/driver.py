"""Runs one made-up request through the engine's programs, and times them without the profiler.

The profiler makes each launch of a CUDA graph several times slower, also after it has stopped.
"""

import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.buckets import GPU_ROUNDS
from kdtree_jax.engine.programs import Pass, Programs
from kdtree_jax.engine.sequence import Sequence
from kdtree_jax.layers.cache import pages_for

_TIMED, _REPEATS = 8, 3  # dispatches
_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding
_DELAY_BYTES, _DELAY_COPIES = 2**30, 200


class Job(NamedTuple):
    size: Pass
    sampled: bool = False

    @property
    def label(self) -> str:
        if isinstance(self.size, int):
            return "prefill"
        label = f"budget {self.size.budget}" if self.size.budget else "plain"
        return f"{label}, sampled" if self.sampled else label

    @property
    def tokens(self) -> int:
        return self.size if isinstance(self.size, int) else self.size.budget + 1

    @property
    def rounds(self) -> int | None:
        return None if isinstance(self.size, int) else GPU_ROUNDS.at(self.size.budget)

    @property
    def uses_drafter(self) -> bool:
        return self.rounds is None or self.tokens > 1


class Seconds(NamedTuple):
    """Of one round, or of a whole prompt."""

    wall: float
    queued: float | None = None  # if the host has launched everything before the device starts
    dispatch: float | None = None  # the host's own time


class Driver:
    def __init__(self, weights: Weights, length: int, context: int, prompt: int) -> None:
        self.weights, self.length, self.context, self.prompt = weights, length, context, prompt
        # Attention on zeros would run faster than on real rows.
        self.caches = jax.tree.map(
            lambda pages: _noise(pages.shape, pages.dtype, pages.sharding),
            weights.allocate_caches(pages_for(length)),
        )
        make = partial(Programs, max_model_len=length, rounds=GPU_ROUNDS, with_trees=True)
        self.drafting = make(weights, self.caches)
        self.plain = make(weights.without_drafter(), self.caches._replace(drafter=()))
        self._result: Any = None

    def compile(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            sizes: Any = ([], [job.size]) if job.rounds else ([job.size], [])
            self._programs(job).prepare(1, *sizes, sampled=job.sampled)
        self.drafting.finish_compiling()
        self.plain.finish_compiling()

    def time(self, job: Job) -> Seconds:
        rows = self.run(job, self.new_rows(job))
        if job.rounds is None:
            return Seconds(statistics.median(self._prompt_seconds(job) for _ in range(_REPEATS)))
        (rows, wall), queued, dispatches = self._pipelined(job, self.run(job, rows)), [], []
        for _ in range(_REPEATS):
            start, rows = time.perf_counter(), self._dispatch(job, rows)
            dispatches.append(time.perf_counter() - start)
            rows, seconds = self._behind_a_delay(job, rows)
            queued.append(seconds)
        times = wall, statistics.median(queued), statistics.median(dispatches)
        return Seconds(*(seconds / job.rounds for seconds in times))

    def new_rows(self, job: Job) -> Rows:
        programs, pages = self._programs(job), pages_for(self.length)
        ids = np.random.default_rng(0).integers(
            0, _TOKEN_IDS, self.context if job.rounds else self.prompt
        )
        params = SamplingParams(temperature=float(job.sampled), top_p=0.95, ignore_eos=True)
        row = programs.new_rows([Sequence(ids.tolist(), params, pages, pages=list(range(pages)))])
        if job.rounds:
            running = {"lengths": self.context, "output_lengths": 1, "status": Status.RUNNING}
            changes: Any = {name: np.full(1, value, np.int32) for name, value in running.items()}
            row = row._replace(**changes)
        return jax.block_until_ready(programs.insert(programs.new_rows([None]), 0, row))

    def run(self, job: Job, rows: Rows) -> Rows:
        """A dispatch of rounds, or a whole prompt, to its end."""
        for _ in [0] if job.rounds else range(0, self.prompt, job.tokens):
            rows = self._dispatch(job, rows)
        return jax.block_until_ready(rows)

    def _programs(self, job: Job) -> Programs:
        return self.drafting if job.uses_drafter else self.plain

    def _dispatch(self, job: Job, rows: Rows) -> Rows:
        """As in the engine, the rows stay where they are. New addresses would update the graphs."""
        spare = self.caches.drafter
        caches = self.caches if job.uses_drafter else self.caches._replace(drafter=())
        (caches, rows), _, self._result = self._programs(job).run(
            DecodeState(caches, rows), job.size, sampled=job.sampled
        )
        self.caches = caches._replace(drafter=caches.drafter or spare)
        return rows

    def _check(self, job: Job) -> None:
        actual, counts = jax.device_get((self._result.tree.actual, self._result.counts))
        if not ((actual == job.tokens) & (counts > 0)).all():
            raise RuntimeError(f"{job.label}: a tree was not full, or the request stopped")

    def _prompt_seconds(self, job: Job) -> float:
        rows, start = self.new_rows(job), time.perf_counter()
        self.run(job, rows)
        return time.perf_counter() - start

    def _pipelined(self, job: Job, rows: Rows) -> tuple[Rows, float]:
        """The mean time from one dispatch's end to the next one's, with one sent ahead as in the
        engine. The device's wait for the very first is no part of a round."""
        rows, ends = self._dispatch(job, rows), []
        for _ in range(_TIMED + 1):
            earlier, rows = self._result.counts, self._dispatch(job, rows)
            ends.append(_time_when_ready(earlier))
        self._check(job)
        return rows, (ends[-1] - ends[0]) / _TIMED

    def _behind_a_delay(self, job: Job, rows: Rows) -> tuple[Rows, float]:
        with ThreadPoolExecutor(1) as watcher:
            delay = _delay(jnp.zeros(_DELAY_BYTES // 4, jnp.uint32))
            start = watcher.submit(_time_when_ready, delay)
            rows = self._dispatch(job, rows)
            seconds = _time_when_ready(rows.status) - start.result()
        self._check(job)
        return rows, seconds


def _time_when_ready(array: jax.Array) -> float:
    array.block_until_ready()
    return time.perf_counter()


@partial(jax.jit, donate_argnums=0)
def _delay(data: jax.Array) -> jax.Array:
    """Keeps the device busy for about a tenth of a second, with one launch."""
    for _ in range(_DELAY_COPIES):
        data = lax.optimization_barrier(~data)
    return data


@partial(jax.jit, static_argnums=(0, 1, 2))
def _noise(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.Array:
    noise = jax.random.normal(jax.random.key(0), shape, dtype)
    return lax.with_sharding_constraint(noise, sharding)

"""Runs made-up requests through the engine's programs, and times them without the profiler.

The profiler makes each launch of a CUDA graph several times slower, also after it has stopped.
"""

import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kdtree_jax.benchmarks.common import direct
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.runner.buckets import GPU_PREFILL_SIZES, GPU_ROUNDS, Batch, Buckets, Mode
from kdtree_jax.runner.masked_steps import Step
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.report import StepReport
from kdtree_jax.runner.steps import DecodeStep, PrefillStep, StartStep
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence

_TIMED = 8  # dispatches
_REPEATS = 3
_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding
_DELAY_BYTES = 2**30
_DELAY_COPIES = 200
_SETTINGS: dict[Mode, dict[str, Any]] = {
    Mode.GREEDY: {},
    Mode.UNTRUNCATED: {"temperature": 1.0},
    Mode.SAMPLED: {"temperature": 1.0, "top_p": 0.95},
    Mode.FULL: {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "logprobs": 5},
}


class Job(NamedTuple):
    size: int | TreeShape  # a prefill pass's tokens, or a round's tree
    mode: Mode = Mode.GREEDY
    cut_to: int | None = None  # the budget that prices leave of the tree

    @property
    def label(self) -> str:
        if isinstance(self.size, int):
            return "prefill"
        label = f"budget {self.size.budget}" if self.size.budget else "plain"
        label += "" if self.cut_to is None else f" cut to {self.cut_to}"
        return f"{label}, {self.mode.name.lower()}" if self.mode else label

    @property
    def tokens(self) -> int:
        if isinstance(self.size, int):
            return self.size
        return (self.size.budget if self.cut_to is None else self.cut_to) + 1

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
    """A round has `batch` rows of `context` cached tokens. Prefill is one `prompt`."""

    def __init__(
        self,
        weights: Weights,
        length: int,
        context: int,
        prompt: int,
        batch: int = 1,
        *,
        capture_collectives: bool = False,
    ) -> None:
        self.weights = weights
        self.context = context
        self.prompt = prompt
        self.batch = batch
        tiles = pages_for(min(max(prompt, 1), GPU_PREFILL_SIZES[-1]))
        buckets = Buckets((), (tiles,), batch, GPU_ROUNDS)
        # Only the first row's context may be a prompt's length.
        pages = pages_for(length) + (batch - 1) * pages_for(context + length - max(context, prompt))
        make = partial(
            ModelRunner,
            buckets=buckets,
            pages=pages,
            max_model_len=length,
            capture_collectives=capture_collectives,
        )
        self._runners = {True: make(weights), False: make(weights.without_drafter())}
        for runner in self._runners.values():
            # Attention on zeros would run faster than on real entries.
            runner.state = runner.state._replace(caches=jax.tree.map(_noise, runner.state.caches))
        self._reports: Any = None
        # Loading a program drops every CUDA graph, which must not happen under a running round.
        _start_delay().block_until_ready()

    def compile(self, jobs: Iterable[Job]) -> None:
        steps: dict[bool, list[Step]] = {True: [], False: []}
        for job in jobs:
            step = self._step(job) if job.rounds else PrefillStep(pages_for(job.tokens))
            steps[job.uses_drafter] += [step, StartStep(job.mode)]
        for drafts, runner in self._runners.items():
            runner.compile(steps[drafts])

    def time(self, job: Job) -> Seconds:
        rows = self.new_rows(job)
        self.run(job, rows)
        if job.rounds is None:
            return Seconds(statistics.median(self._run_seconds(job, rows) for _ in range(_REPEATS)))
        self.run(job, rows)
        wall = self._pipelined(job, rows)
        queued = []
        dispatches = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            self._dispatch(job, rows)
            dispatches.append(time.perf_counter() - start)
            queued.append(self._behind_a_delay(job, rows))
        times = wall, statistics.median(queued), statistics.median(dispatches)
        return Seconds(*(seconds / job.rounds for seconds in times))

    def new_rows(self, job: Job) -> list[Sequence]:
        """A round's rows start with no prefill, on the noise that the cache holds."""
        runner = self._runners[job.uses_drafter]
        shape = (self.batch, self.context) if job.rounds else (1, self.prompt)
        prompts = np.random.default_rng(0).integers(0, _TOKEN_IDS, shape).tolist()
        room = runner.inputs.max_model_len - max(self.context, self.prompt)
        params = SamplingParams(max_tokens=room, ignore_eos=True, **_SETTINGS[job.mode])
        rows = direct.seated(runner, [Request(prompt, params) for prompt in prompts])
        for row in rows if job.rounds else []:
            runner.start(Start(row, 0), Tile(row, 0), job.mode)
        jax.block_until_ready(runner.state)
        return rows

    def run(self, job: Job, rows: list[Sequence]) -> None:
        """A dispatch of rounds, or a whole prompt, to its end."""
        runner = self._runners[job.uses_drafter]
        if job.rounds:
            self._dispatch(job, rows)
        else:
            direct.prefill(runner, rows, job.mode)
        runner.state.slots.status.block_until_ready()

    def _step(self, job: Job) -> DecodeStep:
        assert isinstance(job.size, TreeShape)
        step = self._runners[job.uses_drafter].decode_step(Batch(self.batch, job.mode), job.size)
        return replace(step, cuts=job.cut_to is not None)

    def _dispatch(self, job: Job, rows: list[Sequence]) -> None:
        step = self._step(job)
        too_dear = np.arange(step.shape.budget + 1) >= job.tokens
        prices = np.tile(2 * too_dear.astype(np.float32), (len(rows), 1))
        self._reports, _ = self._runners[job.uses_drafter].decode(rows, step, prices)

    def _check(self, job: Job) -> None:
        outcomes = StepReport(self._reports).outcomes(list(range(self.batch)))
        if not (outcomes.nodes == job.tokens).all():
            raise RuntimeError(f"{job.label}: a tree was not full, or the request stopped")

    def _run_seconds(self, job: Job, rows: list[Sequence]) -> float:
        start = time.perf_counter()
        self.run(job, rows)
        return time.perf_counter() - start

    def _pipelined(self, job: Job, rows: list[Sequence]) -> float:
        """The mean time from one dispatch's end to the next one's, with one sent ahead as in the
        engine. The device's wait for the very first is no part of a round."""
        self._dispatch(job, rows)
        ends = []
        for _ in range(_TIMED + 1):
            earlier = self._reports
            self._dispatch(job, rows)
            ends.append(_time_when_ready(earlier))
        self._check(job)
        return (ends[-1] - ends[0]) / _TIMED

    def _behind_a_delay(self, job: Job, rows: list[Sequence]) -> float:
        with ThreadPoolExecutor(1) as watcher:
            start = watcher.submit(_time_when_ready, _start_delay())
            self._dispatch(job, rows)
            seconds = _time_when_ready(self._reports) - start.result()
        self._check(job)
        return seconds


def _time_when_ready(array: jax.Array) -> float:
    array.block_until_ready()
    return time.perf_counter()


def _start_delay() -> jax.Array:
    return _delay(jnp.zeros(_DELAY_BYTES // 4, jnp.uint32))


@partial(jax.jit, donate_argnums=0)
def _delay(data: jax.Array) -> jax.Array:
    """Keeps the device busy for about a tenth of a second, with one launch."""
    for _ in range(_DELAY_COPIES):
        data = lax.optimization_barrier(~data)
    return data


@partial(jax.jit, donate_argnums=0)
def _noise(pages: jax.Array) -> jax.Array:
    return pages + jax.random.normal(jax.random.key(0), pages.shape, pages.dtype)

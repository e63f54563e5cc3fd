"""Runs made-up requests through the engine's programs, and times them without the profiler.

The profiler makes each launch of a CUDA graph several times slower, also after it has stopped.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from kdtree_jax.benchmarks.common import direct
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.auto.tuner import UNAFFORDABLE
from kdtree_jax.engine.in_flight import rounds_ahead
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.cache import CacheLayout, pages_for
from kdtree_jax.runner.buckets import GPU_PREFILL_SIZES, Buckets, Mode, RoundSize
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.prompt_steps import StartStep
from kdtree_jax.runner.report import Report, read_outcomes
from kdtree_jax.runner.step import Step
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence
from pallas_kernels.fp8 import rows as fp8_rows

_UNTIMED_ROUNDS = 4
_TIMED_ROUNDS = 24
_PROMPT_REPEATS = 3
_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding
_SETTINGS: dict[Mode, dict[str, Any]] = {
    Mode.GREEDY: {},
    Mode.UNTRUNCATED: {"temperature": 1.0},
    Mode.SAMPLED: {"temperature": 1.0, "top_p": 0.95},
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
    def is_a_round(self) -> bool:
        return not isinstance(self.size, int)

    @property
    def uses_drafter(self) -> bool:
        return not self.is_a_round or self.tokens > 1


class Seconds(NamedTuple):
    """Of one round, or of a whole prompt."""

    wall: float
    dispatch: float | None = None  # that the calling thread takes to send a round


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
        long_pass: bool = False,
        fast_all_reduce: tuple[RoundSize, ...] = (),
        capture_collectives: bool = False,
    ) -> None:
        self.weights = weights
        self.context = context
        self.prompt = prompt
        self.batch = batch
        tiles = pages_for(min(max(prompt, 1), GPU_PREFILL_SIZES[-1]))
        buckets = Buckets((), (tiles,), batch, fast_all_reduce=fast_all_reduce)
        # Only the first row's context may be a prompt's length.
        pages = pages_for(length) + (batch - 1) * pages_for(context + length - max(context, prompt))
        self._make = partial(
            ModelRunner,
            buckets=buckets.with_long_pass() if long_pass else buckets,
            pages=pages,
            max_model_len=length,
            capture_collectives=capture_collectives,
        )
        self._runners: dict[bool, ModelRunner] = {}  # by whether they have the drafter

    def compile(self, jobs: Iterable[Job]) -> None:
        steps = defaultdict[bool, list[Step]](list)
        for job in jobs:
            if job.uses_drafter not in self._runners:  # each has a whole cache
                self._runners[job.uses_drafter] = self._new_runner(job.uses_drafter)
            runner = self._runners[job.uses_drafter]
            steps[job.uses_drafter].append(StartStep(job.mode))
            if job.is_a_round:
                steps[job.uses_drafter] += runner.round_steps(self._size(job), job.mode)
            else:
                passes = direct.passes(runner.buckets, self._seated(job))
                steps[job.uses_drafter] += (runner.prefill_step(len(each)) for each in passes)
        for drafts, ours in steps.items():
            self._runners[drafts].compile(ours)

    def time(self, job: Job) -> Seconds:
        rows = self.new_rows(job)
        if job.is_a_round:
            return self._time_rounds(job, rows)
        seconds = []
        for _ in range(1 + _PROMPT_REPEATS):
            start = time.perf_counter()
            self.run(job, rows)
            seconds.append(time.perf_counter() - start)
        return Seconds(statistics.median(seconds[1:]))

    def new_rows(self, job: Job) -> list[Sequence]:
        """A round's rows start with no prefill, on the noise that the cache holds."""
        runner = self._runners[job.uses_drafter]
        rows = self._seated(job)
        for row in rows if job.is_a_round else []:
            runner.start(Start(row, 0), Tile(row, 0), job.mode)
        jax.block_until_ready(runner.state)
        return rows

    def run(self, job: Job, rows: list[Sequence]) -> None:
        """A round, or a whole prompt, to its end."""
        runner = self._runners[job.uses_drafter]
        if job.is_a_round:
            self._send_round(job, rows)
        else:
            direct.prefill(runner, rows, job.mode)
        runner.state.slots.status.block_until_ready()

    def _seated(self, job: Job) -> list[Sequence]:
        runner = self._runners[job.uses_drafter]
        shape = (self.batch, self.context) if job.is_a_round else (1, self.prompt)
        prompts = np.random.default_rng(0).integers(0, _TOKEN_IDS, shape).tolist()
        room = runner.limits.max_model_len - max(self.context, self.prompt)
        params = SamplingParams(max_tokens=room, ignore_eos=True, **_SETTINGS[job.mode])
        return direct.seated(runner, [Request(prompt, params) for prompt in prompts])

    def _new_runner(self, drafts: bool) -> ModelRunner:
        runner = self._make(self.weights if drafts else self.weights.without_drafter())
        # Attention on zeros would run faster than on real entries.
        noise = partial(_noise, layout=self.weights.target.cache_layout())
        runner.state = runner.state.with_caches(jax.tree.map(noise, runner.state.caches))
        return runner

    def _size(self, job: Job) -> RoundSize:
        assert isinstance(job.size, TreeShape)
        return RoundSize(self.batch, job.size)

    def _send_round(self, job: Job, rows: list[Sequence]) -> Report:
        runner = self._runners[job.uses_drafter]
        size = self._size(job)
        prices = [UNAFFORDABLE * (node >= job.tokens) for node in range(size.tree.budget + 1)]
        return runner.close_round(runner.open_round(rows, size, [prices] * len(rows)), job.mode)[0]

    def _time_rounds(self, job: Job, rows: list[Sequence]) -> Seconds:
        """The mean time from one round's end to the next one's, with as many sent ahead as in
        the engine. The first few build their CUDA graphs, and do not count."""
        ahead = rounds_ahead(self._size(job).nodes, on_gpu=self.weights.on_gpu)
        reports = deque(self._send_round(job, rows) for _ in range(ahead))
        ends = []
        dispatches = []
        for _ in range(_UNTIMED_ROUNDS + _TIMED_ROUNDS):
            start = time.perf_counter()
            reports.append(self._send_round(job, rows))
            dispatches.append(time.perf_counter() - start)
            reports.popleft().block_until_ready()
            ends.append(time.perf_counter())
        self._check(job, reports[-1])
        wall = (ends[-1] - ends[_UNTIMED_ROUNDS - 1]) / _TIMED_ROUNDS
        return Seconds(wall, statistics.median(dispatches))

    def _check(self, job: Job, report: Report) -> None:
        if not (read_outcomes(np.asarray(report)).nodes == job.tokens).all():
            raise RuntimeError(f"{job.label}: a tree was not full, or the request stopped")


@partial(jax.jit, donate_argnums=0, static_argnames="layout")
def _noise(pages: jax.Array, layout: CacheLayout) -> jax.Array:
    """`layout` is the target's, which alone may hold FP8."""
    if layout.fp8_rank is not None and fp8_rows.holds_fp8(pages):
        entries = jax.random.normal(jax.random.key(0), (*pages.shape[:2], layout.width))
        return pages + fp8_rows.pack(entries, layout.fp8_rank)
    return pages + jax.random.normal(jax.random.key(0), pages.shape, pages.dtype)

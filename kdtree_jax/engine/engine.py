"""Continuous batching: each step admits requests, prefills a chunk of each, and runs rounds.

The host hands the device a step before it reads the one before, so the device never waits. That
needs no more pages: a request holds all that it could need, and its row stops by itself.
"""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import jax

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.buckets import Buckets
from kdtree_jax.engine.budget import BudgetPolicy, Workload, pacing_rows, workload_of
from kdtree_jax.engine.hosts import SharedTimes, shared_random
from kdtree_jax.engine.pipeline import Pipeline
from kdtree_jax.engine.programs import Programs
from kdtree_jax.engine.report import Reports, RowReport, StepReport, read_reports
from kdtree_jax.engine.scheduler import Scheduler
from kdtree_jax.engine.sequence import Sequence
from kdtree_jax.layers.cache import pages_for

# Called for each request after each round, with that request's row of the result.
RoundObserver = Callable[[Sequence, RoundResult], None]
_FINISH_REASONS: dict[int, str] = {Status.STOP: "stop", Status.LENGTH: "length"}


class NonFiniteLogitsError(FloatingPointError):
    """The target's logits were NaN or infinite, so it chose no token."""


class _Step(NamedTuple):
    """A prefill chunk or a few rounds, on their way."""

    requests: dict[int, Sequence]  # by row
    reports: Reports
    budget: int | None = None  # None for prefill
    workload: Workload | None = None
    result: RoundResult | None = None


class Engine:
    """Not thread-safe, except for `Sequence.abort`."""

    def __init__(
        self,
        weights: Weights,
        buckets: Buckets,
        *,
        pages: int,
        max_model_len: int,
        observer: RoundObserver | None = None,
    ) -> None:
        self.caches = weights.allocate_caches(pages)
        self.programs = Programs(
            weights, self.caches, max_model_len, rounds=buckets.rounds, with_trees=bool(observer)
        )
        self.policy = BudgetPolicy([shape.budget for shape in buckets.shapes], buckets.rounds)
        self.drafted_rows = self.accepted_drafts = 0  # over all rounds that had a tree
        self._weights, self._buckets, self._observer = weights, buckets, observer
        self._pages, self._max_model_len = pages, max_model_len
        self._seeds = shared_random()
        self._prepared: set[tuple[int, bool]] = set()
        self._times = SharedTimes[tuple[Workload, int]]()
        self._clear()

    def request(self, prompt_ids: list[int], params: SamplingParams) -> Sequence:
        longest = min(len(prompt_ids) + params.max_tokens, self._max_model_len)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        return Sequence(prompt_ids, params, pages_needed=pages_for(longest), seed=seed)

    def submit(self, request: Sequence) -> None:
        # It stays on until the engine is idle, so the order in which rows end compiles nothing.
        self._sampled |= request.params.temperature > 0 or request.params.logprobs
        self.scheduler.waiting.append(request)

    def step(self) -> None:
        """Advances every submitted request that has a slot. Tokens may arrive a step later."""
        try:
            self._step()
        except BaseException:
            # The step may have donated its buffers, or advanced rows without reporting them.
            for request in (*self.scheduler.running.values(), *self.scheduler.waiting):
                request.abort(RuntimeError("an error in another call interrupted this request"))
            self._clear()
            if any(pages.is_deleted() for pages in jax.tree.leaves(self.caches)):
                self.caches = self._weights.allocate_caches(self._pages)
            raise

    def _step(self) -> None:
        self._release_finished()
        for slot in self.scheduler.admit():
            self._prefilling[slot] = None, 0
        if self.scheduler.running:
            self._prepare()
        already_sent = len(self._pipeline.steps)
        for slot in list(self._prefilling):
            self._pipeline.dispatch(partial(self._prefill_chunk, slot))
        if any(map(self._needs_another_round, self._decoding)):
            self._pipeline.dispatch(self._round)
        self._collect(leave=int(len(self._pipeline.steps) > already_sent))
        self._release_finished()
        if self._times.due:
            self._share_times()

    def _clear(self) -> None:
        self.scheduler = Scheduler(self._buckets.max_num_seqs, self._pages)
        self._pipeline = Pipeline[_Step](self._clock)
        # Each is a batch of one, with its count of cached tokens, until its prompt is done.
        self._prefilling: dict[int, tuple[Rows | None, int]] = {}
        self._decoding: dict[int, Sequence] = {}  # the slots that may be running in `_batch`
        self._batch: Rows | None = None
        self._sampled = False

    def _release_finished(self) -> None:
        for slot in self.scheduler.release_finished():
            self._prefilling.pop(slot, None)
            if self._decoding.pop(slot, None):
                # The host ended this request, so its row would go on writing to the freed pages.
                # The round on its way may still do so, but that runs before their next owner.
                self._place(slot, self.programs.new_rows([None]))
        if not self.scheduler.running:
            self._collect()
            if not self.scheduler.waiting:
                self._batch, self._sampled = None, False

    def _prepare(self) -> None:
        """Widens the batch to hold every running request, and compiles what it could need."""
        narrow = 0 if self._batch is None else len(self._batch.status)
        size, programs = (
            max(narrow, self._buckets.batch_for(max(self.scheduler.running))),
            self.programs,
        )
        if (size, self._sampled) not in self._prepared:
            self._collect()  # a round that ended while this compiles would seem to take no time
            shapes = self._buckets.shapes_for(size)
            programs.prepare(size, self._buckets.chunks, shapes, sampled=self._sampled)
            programs.finish_compiling()
            self._prepared.add((size, self._sampled))
        if size > narrow:
            wide = programs.new_rows([None] * size)
            self._batch = wide if self._batch is None else programs.insert(wide, 0, self._batch)

    def _place(self, slot: int, row: Rows) -> None:
        assert self._batch is not None
        self._batch = self.programs.insert(self._batch, slot, row)

    def _prefill_chunk(self, slot: int) -> _Step:
        request, (row, cached) = self.scheduler.running[slot], self._prefilling.pop(slot)
        chunk = self._buckets.chunk_for(len(request.prompt_ids) - cached)
        state = DecodeState(self.caches, row or self.programs.new_rows([request]))
        (self.caches, row), reports, _ = self.programs.run(state, chunk, sampled=self._sampled)
        reports.copy_to_host_async()
        if cached + chunk < len(request.prompt_ids):
            self._prefilling[slot] = row, cached + chunk
        else:
            self._place(slot, row)
            self._decoding[slot] = request
        return _Step({0: request}, reports)

    def _needs_another_round(self, slot: int) -> bool:
        """Whether it is likely to outlast the steps on their way. If not, a round may be wasted."""
        request = self._decoding[slot]
        made, expected = len(request.output_ids), 0
        for step in self._pipeline.steps:
            if request in step.requests.values():
                rate = (made - 1) / request.rounds if step.budget and request.rounds else 1
                expected += int(rate * len(step.reports))
        return expected < self._tokens_left(request)

    def _tokens_left(self, request: Sequence) -> int:
        room = self._max_model_len - len(request.prompt_ids)
        return min(request.params.max_tokens, room) - len(request.output_ids)

    def _round(self) -> _Step:
        assert self._batch is not None
        size = len(self._batch.status)
        contexts = [len(r.prompt_ids) + len(r.output_ids) for r in self._decoding.values()]
        workload = workload_of((size, self._sampled), contexts)
        shapes = {shape.budget: shape for shape in self._buckets.shapes_for(size)}
        budget = self.policy.choose(workload, list(shapes))
        (self.caches, self._batch), reports, result = self.programs.run(
            DecodeState(self.caches, self._batch), shapes[budget], sampled=self._sampled
        )
        reports.copy_to_host_async()
        return _Step(dict(self._decoding), reports, budget, workload, result)

    def _collect(self, leave: int = 0) -> None:
        while len(self._pipeline.steps) > leave:
            self._read(*self._pipeline.collect(lambda step: read_reports(step.reports)))

    def _read(self, step: _Step, report: StepReport, seconds: float) -> None:
        live, rows, result = _live(step), report.rows(), jax.device_get(step.result)
        if live and step.budget is not None and step.workload is not None:
            self._count_acceptance(step.budget, report, live)
            # Rounds in which every row had ended are cheap, and would flatter their budget.
            rounds = max(len(rows[row].counts) for row in live)
            if rounds == len(step.reports) and len(self._buckets.shapes) > 1:
                self._times.add((step.workload, step.budget), seconds / rounds)
        for row, request in live.items():
            if rows[row].status not in (Status.PREFILL, Status.RUNNING):
                self._decoding = {s: r for s, r in self._decoding.items() if r is not request}
            rounds = _record(request, rows[row])
            if step.budget is None:
                request.prefill_seconds += seconds
                continue
            request.round_seconds += seconds
            for index in range(rounds):
                request.rounds += 1
                if self._observer is not None and result is not None:
                    self._observer(request, jax.tree.map(itemgetter((index, row)), result))

    def _count_acceptance(self, budget: int, report: StepReport, live: dict[int, Sequence]) -> None:
        if budget:
            self.accepted_drafts += report.accepted_drafts(list(live))
            self.drafted_rows += report.uncut_rounds(list(live))
        if len(self._buckets.shapes) > 1:
            left = {row: self._tokens_left(request) for row, request in live.items()}
            rows = pacing_rows(left, others_wait=bool(self.scheduler.waiting))
            for nodes in report.accepted_nodes(rows):
                self.policy.add_nodes(budget, nodes)

    def _share_times(self) -> None:
        if self._times.needs_idle_devices:
            self._collect()
            jax.block_until_ready((self.caches, self._batch))
        for (workload, budget), seconds in self._times.share():
            self.policy.add_time(workload, budget, seconds)

    def _clock(self) -> float:
        """Wall time that stands still while a program compiles."""
        return time.perf_counter() - self.programs.compile_seconds


def _live(step: _Step) -> dict[int, Sequence]:
    return {row: request for row, request in step.requests.items() if not request.finish_reason}


def _record(request: Sequence, report: RowReport) -> int:
    """Returns the passes that the request used. A stop string makes the later ones void."""
    before = len(request.output_ids)
    request.output_ids += report.tokens
    if request.params.logprobs:
        request.logprobs += report.logprobs
    request.finish_reason = request.finish_reason or _FINISH_REASONS.get(report.status)
    if request.on_tokens is not None:
        request.on_tokens(request)
    if (kept := len(request.output_ids) - before) < len(report.tokens):
        return bisect_left(list(accumulate(report.counts)), kept) + 1
    if report.status == Status.NON_FINITE:
        position = len(request.prompt_ids) + len(request.output_ids)
        problem = f"the target's logits for position {position} are NaN or infinite"
        request.abort(NonFiniteLogitsError(f"{problem}; the weights may be damaged"))
    return len(report.counts)

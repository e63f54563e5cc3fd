"""The engine thread's work: plan a step, send it to the device, and read the one before.

A step is sent before the last is read, so the device never waits for the host.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import Status
from kdtree_jax.engine.auto.acceptance import RoundOutcomes
from kdtree_jax.engine.auto.budget import Workload, workload_of
from kdtree_jax.engine.auto.tuner import TreeChoice, Tuner
from kdtree_jax.engine.batching import BatchPolicy
from kdtree_jax.engine.delta import Delta, NonFiniteLogitsError
from kdtree_jax.engine.grammars import CompileQueue, Decide, tree_masks
from kdtree_jax.engine.held_masks import cut_at_misses, masks_to_hold, may_hold
from kdtree_jax.engine.in_flight import Member, SentPrefill, SentRounds, staying
from kdtree_jax.engine.pipeline import Pipeline
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.report import RowReport, StepReport, read_scores
from kdtree_jax.scheduler.plan import StepPlan
from kdtree_jax.scheduler.scheduler import Scheduler
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.grammar import Grammar
from pallas_kernels.attention.geometry import PAGE_SIZE

_FINISH_REASONS: dict[int, str] = {
    Status.STOP: "stop",
    Status.LENGTH: "length",
    Status.NON_FINITE: "error",
}


@dataclass
class Counters:
    """Since the engine started. Any thread may read them."""

    prefill_tokens: int = 0  # that were computed, so without cache hits
    drafted_rounds: int = 0  # one for each row of a round with a tree
    accepted_drafts: int = 0


class EngineLoop:
    def __init__(
        self, runner: ModelRunner, deliver: Callable[[int, list[Delta]], None], decide: Decide
    ) -> None:
        """`deliver` gets a caller and its deltas."""
        self.runner = runner
        self.counters = Counters()
        self.refusal: Exception | None = None  # while set, every new request gets this error
        self.scheduler = self._new_scheduler()
        self.compile_queue = CompileQueue(runner.grammars, decide)
        self._deliver = deliver
        self._decide = decide
        buckets = runner.buckets
        budgets = [shape.budget for shape in buckets.shapes]
        self._tuner = Tuner(
            budgets, buckets.rounds, slots=buckets.max_num_seqs, expert_share=buckets.expert_share
        )
        self._batches = BatchPolicy(runner)
        self._pipeline = Pipeline[SentPrefill | SentRounds](self._clock)
        self._sequences = defaultdict[int, dict[int, Sequence]](dict)  # by caller and index
        self._deltas = defaultdict[int, list[Delta]](list)  # not delivered yet, by caller

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._pipeline.steps and not self.compile_queue.pending

    def add(
        self,
        caller: int,
        index: int,
        prompt_ids: list[int],
        params: SamplingParams,
        grammar: Grammar | None = None,
    ) -> None:
        sequence = Sequence.of(caller, index, prompt_ids, params, self.runner.inputs.max_model_len)
        self._sequences[caller][index] = sequence
        if grammar is None:
            self.scheduler.add(sequence)
        else:
            self.compile_queue.add(sequence, grammar)
        if self.refusal is not None:
            self._fail([sequence], self.refusal)

    def abort(self, caller: int, index: int | None) -> None:
        """Ends one request, or all of a caller's. Only another host can still be reading them."""
        own = self._sequences.get(caller, {})
        chosen = [own[each] for each in (own if index is None else [index]) if each in own]
        self._fail(chosen, RuntimeError("process 0 has dropped this request"))

    def step(self) -> None:
        for sequence in self.compile_queue.take_ready(idle=self.scheduler.idle):
            self.scheduler.add(sequence)
        was_idle = not self.scheduler.running
        plan = self.scheduler.schedule()
        if not any(map(self._needs_another_step, plan.decodes)):
            plan.decodes = []
        sending = bool(plan.tiles or plan.decodes)
        if sending:
            self._send(plan, was_idle)
        while len(self._pipeline.steps) > sending:
            self._read_oldest()

    def recover(self, error: Exception) -> None:
        """A failed step costs the requests that had state on the device. Waiting ones go on."""
        self._fail(list(self.scheduler.running), error)
        waiting = self.scheduler.waiting
        self.scheduler = self._new_scheduler()
        for queue in waiting.values():
            for sequence in queue:
                self.scheduler.add(sequence)
        self._pipeline = Pipeline(self._clock)
        self.runner.reset()

    def _new_scheduler(self) -> Scheduler:
        buckets = self.runner.buckets
        return Scheduler(
            slots=buckets.max_num_seqs,
            pages=self.runner.pages,
            tiles_a_step=buckets.prefill_tiles[-1],
            round_tokens=buckets.shapes[-1].longest_path,
            lookahead=2 * buckets.tokens_a_step,
        )

    def _needs_another_step(self, sequence: Sequence) -> bool:
        """Whether it is likely to outlast the steps in flight. If not, a step may be wasted."""
        rate = (sequence.output_length - 1) / sequence.rounds if sequence.rounds else 1
        return int(rate * sequence.passes_in_flight) < sequence.tokens_left

    def _send(self, plan: StepPlan, was_idle: bool) -> None:
        for start in plan.starts:
            self._tuner.start(start.sequence.held_slot)
        batch, choice, holds = _from_json(
            self._decide(partial(self._choose, plan.decodes, was_idle))
        )
        scoring = any(sequence.tokens_to_score(page) for sequence, page in plan.tiles)
        if batch not in self.runner.ready or (scoring and not self.runner.can_score):
            # A step that ended while this compiles would seem to have taken no time.
            jax.block_until_ready([step.result for step in self._pipeline.steps])
            self.runner.prepare([batch], scoring=scoring)
        if plan.tiles:
            self._pipeline.dispatch(partial(self._send_prefill, plan, batch.mode, scoring))
        if plan.decodes and holds:
            self._pipeline.dispatch(partial(self._send_holding_rounds, plan.decodes, batch))
        elif plan.decodes and batch.masked:
            self._send_masked_round(plan.decodes, batch)
        elif plan.decodes:
            self._pipeline.dispatch(partial(self._send_rounds, plan.decodes, batch, choice))

    def _choose(self, decodes: list[Sequence], was_idle: bool) -> list[Any]:
        """The batch, the trees and whether to hold masks, as JSON. Measured times decide these."""
        batch = self._batches.choose(self.scheduler.running, len(decodes), was_idle=was_idle)
        offered = [shape.budget for shape in self.runner.buckets.shapes_for(batch.size)]
        choice = TreeChoice(offered[0])
        if decodes and self._is_tuned(batch):
            left = {sequence.held_slot: sequence.tokens_left for sequence in decodes}
            others_wait = bool(self.scheduler.waiting)
            workload = _workload(batch, decodes)
            choice = self._tuner.choose(workload, offered, left, others_wait=others_wait)
        prices = None if choice.prices is None else choice.prices.tolist()
        holds = self.runner.buckets.holds_masks(batch) and may_hold(decodes)
        return [*batch, choice.budget, prices, choice.trial, holds]

    def _is_tuned(self, batch: Batch) -> bool:
        return len(self.runner.buckets.shapes) > 1 and not batch.masked

    def _send_prefill(self, plan: StepPlan, mode: Mode, scoring: bool) -> SentPrefill:
        result = self.runner.prefill(plan.tiles)
        scored = []
        if scoring:
            result = self.runner.score(plan.tiles)
            scored = [(Member.of(sequence), page) for sequence, page in plan.tiles]
        self.counters.prefill_tokens += sum(len(s.page_tokens(page)) for s, page in plan.tiles)
        starts = [
            (Member.of(start.sequence), self.runner.start(start, plan.tiles[start.tile], mode))
            for start in plan.starts
        ]
        return SentPrefill(
            result, {sequence for sequence, _ in (*plan.tiles, *plan.starts)}, starts, scored
        )

    def _send_rounds(self, decodes: list[Sequence], batch: Batch, choice: TreeChoice) -> SentRounds:
        shape = next(each for each in self.runner.buckets.shapes if each.budget == choice.budget)
        step = self.runner.decode_step(batch, shape)
        reports, trees = self.runner.decode(decodes, step, choice.prices)
        for sequence in decodes:
            sequence.passes_in_flight += step.rounds
        workload = _workload(batch, decodes) if self._is_tuned(batch) else None
        return SentRounds(reports, list(map(Member.of, decodes)), choice, workload, trees)

    def _send_holding_rounds(self, decodes: list[Sequence], batch: Batch) -> SentRounds:
        step = self.runner.decode_step(batch, self.runner.buckets.masked_shape)
        held = masks_to_hold(decodes)
        reports, trees = self.runner.decode_holding(decodes, step, held)
        for sequence in decodes:
            sequence.passes_in_flight += step.rounds
        members = list(map(Member.of, decodes))
        return SentRounds(reports, members, TreeChoice(step.shape.budget), None, trees, held)

    def _send_masked_round(self, decodes: list[Sequence], batch: Batch) -> None:
        """The masks need every earlier token, so the host catches up during the verify pass."""
        runner = self.runner
        members = list(map(Member.of, decodes))
        rows = runner.inputs.batch_rows(decodes, batch.size)
        drafted = runner.draft_and_verify(rows, batch)
        for sequence in decodes:
            sequence.passes_in_flight += 1
        while self._pipeline.steps:
            self._read_oldest()

        def commit() -> SentRounds:
            live = staying(members)
            masks = tree_masks(live, np.asarray(drafted), runner.inputs.vocab_size, self._decide)
            reports, trees = runner.commit(rows, batch, masks)
            choice = TreeChoice(runner.buckets.masked_shape.budget)
            return SentRounds(reports, members, choice, None, trees)

        self._pipeline.dispatch(commit)

    def _read_oldest(self) -> None:
        sent, _, seconds = self._pipeline.collect(lambda sent: sent.result.block_until_ready())
        if isinstance(sent, SentPrefill):
            self._read_prefill(sent, seconds)
        else:
            self._read_rounds(sent, seconds)
        self._flush()

    def _read_prefill(self, sent: SentPrefill, seconds: float) -> None:
        for sequence in sent.sequences:
            sequence.prefill_seconds += seconds
        for sequence, scores in sent.scores():
            self._record_scores(sequence, scores)
        for sequence, row in sent.first_tokens():
            sequence.passes_in_flight -= 1
            self._record(sequence, row, Delta(sequence.index))

    def _read_rounds(self, sent: SentRounds, seconds: float) -> None:
        if not (live := staying(sent.members)):
            return
        report = StepReport(sent.result)
        self._learn(sent, report.outcomes(list(live)), list(live.values()), seconds)
        rows = report.rows()
        missed = cut_at_misses(live, rows, sent.held or {})
        for sequence, row, rounds in sent.deltas(rows, seconds):
            sequence.passes_in_flight -= len(row.counts)
            sequence.rounds += len(rounds.round_counts)
            self._record(sequence, row, rounds)
        for sequence in missed:
            sequence.rewinds += 1
            sequence.passes_in_flight = 0
            self.runner.rewind(sequence)

    def _learn(
        self, sent: SentRounds, outcomes: RoundOutcomes, live: list[Sequence], seconds: float
    ) -> None:
        self._batches.add_step(seconds)
        if sent.choice.budget and not sent.choice.trial:
            self.counters.drafted_rounds += int(outcomes.whole.sum())
            self.counters.accepted_drafts += int((outcomes.paths > 0).sum())
        if sent.workload is not None:
            slots = [sequence.held_slot for sequence in live]
            round_seconds = seconds / len(outcomes.paths)
            self._tuner.learn(sent.workload, sent.choice, slots, outcomes, round_seconds)

    def _record(self, sequence: Sequence, row: RowReport, rounds: Delta) -> None:
        self.scheduler.extend(sequence, row.tokens)
        finish_reason = _FINISH_REASONS.get(row.status)
        if not row.tokens and finish_reason is None:
            return
        error = None
        if row.status == Status.NON_FINITE:
            error = sequence.grammar_error or _non_finite(len(sequence.token_ids))
        delta = rounds._replace(
            token_ids=row.tokens,
            scores=read_scores(row.scores) if sequence.params.logprobs else None,
            finish_reason=finish_reason,
            error=error,
            prefill_seconds=sequence.prefill_seconds,
            cached_tokens=sequence.cached_tokens,
            preemptions=sequence.preemptions,
        )
        self._deltas[sequence.caller].append(delta)
        if finish_reason is not None:
            self._remove(sequence)

    def _record_scores(self, sequence: Sequence, scores: Scores) -> None:
        if (failed := np.isnan(scores.logprobs)).any():
            position = sequence.scored_pages * PAGE_SIZE + 1 + int(failed.argmax())
            return self._fail([sequence], _non_finite(position))
        sequence.scored_pages += 1
        self._deltas[sequence.caller].append(Delta(sequence.index, prompt_scores=scores))

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        for sequence in sequences:
            self._deltas[sequence.caller].append(Delta.failed(sequence.index, error))
            self._remove(sequence)
        self._flush()

    def _remove(self, sequence: Sequence) -> None:
        if sequence in self.compile_queue.pending:
            self.compile_queue.remove(sequence)
        else:
            self.scheduler.remove(sequence)
        del self._sequences[sequence.caller][sequence.index]
        if not self._sequences[sequence.caller]:
            del self._sequences[sequence.caller]

    def _flush(self) -> None:
        while self._deltas:
            self._deliver(*self._deltas.popitem())

    def _clock(self) -> float:
        """Wall time that stands still while programs compile."""
        return time.perf_counter() - self.runner.compile_seconds


def _from_json(decision: list[Any]) -> tuple[Batch, TreeChoice, bool]:
    size, mode, masked, budget, prices, trial, holds = decision
    prices = None if prices is None else np.array(prices, np.float32)
    return Batch(size, Mode(mode), masked), TreeChoice(budget, prices, trial), holds


def _workload(batch: Batch, decodes: list[Sequence]) -> Workload:
    return workload_of(batch, [len(sequence.token_ids) for sequence in decodes])


def _non_finite(position: int) -> NonFiniteLogitsError:
    problem = f"the target's logits for position {position} are NaN or infinite"
    return NonFiniteLogitsError(f"{problem}; the weights may be damaged")

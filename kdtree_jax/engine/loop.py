"""The engine thread's work: plan a step, send it to the device, and read the one before.

A step is a prefill pass, a round, or both, and then the round rides along in the pass if it can.
A step is sent before the last is read, so that the device does not wait for the host.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.auto.budget import Workload, workload_of
from kdtree_jax.engine.auto.tuner import TreeChoice, Tuner
from kdtree_jax.engine.batching import BatchPolicy
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.grammar_masks import start_masks, tree_masks
from kdtree_jax.engine.grammar_queue import GrammarQueue
from kdtree_jax.engine.image_feed import ImageFeed
from kdtree_jax.engine.in_flight import (
    Member,
    Pipeline,
    SentPrefill,
    SentRound,
    rounds_ahead,
    staying,
)
from kdtree_jax.engine.ledger import Ledger
from kdtree_jax.engine.offloading import Offloader
from kdtree_jax.hosts.agreement import Decide
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.runner.model_runner import ModelRunner, OpenRound
from kdtree_jax.runner.report import read_outcomes, read_rows
from kdtree_jax.scheduler.host_pages import Copies
from kdtree_jax.scheduler.pass_budget import PassBudget
from kdtree_jax.scheduler.plan import StepPlan
from kdtree_jax.scheduler.scheduler import Scheduler
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.grammar import Grammar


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
        self.image_feed = ImageFeed(runner, decide)
        offloading = runner.offloading
        self.offloader = None if offloading is None else Offloader(runner, offloading, decide)
        self.paused = False
        self.scheduler = self._new_scheduler()
        self.grammar_queue = GrammarQueue(runner.grammars, runner.limits.slots, decide)
        self.ledger = Ledger(deliver, self._remove)
        self._decide = decide
        buckets = runner.buckets
        budgets = [shape.budget for shape in buckets.shapes]
        self._tuner = Tuner(budgets, slots=buckets.max_num_seqs, expert_share=buckets.expert_share)
        self._batches = BatchPolicy(runner)
        self._pipeline = Pipeline[SentPrefill | SentRound](self._clock)
        self._pass_seconds = 0.0  # of the last prefill pass that was read

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._pipeline.steps and not self.grammar_queue.pending

    @property
    def at_rest(self) -> bool:
        """Whether no request has a slot or a page, and no step will run unless a command comes."""
        return self.paused or self.idle

    def add(
        self,
        caller: int,
        index: int,
        prompt_ids: list[int],
        params: SamplingParams,
        grammar: Grammar | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        sequence = Sequence.of(caller, index, prompt_ids, params, self.runner.limits.max_model_len)
        sequence.images = images
        self.ledger.open(sequence)
        if grammar is None:
            self.scheduler.add(sequence)
        else:
            self.grammar_queue.add(sequence, grammar)
        if self.refusal is not None:
            self.ledger.fail([sequence], self.refusal)

    def step(self) -> None:
        self._admit_compiled_grammars()
        was_idle = not self.scheduler.running
        plan = self._plan()
        if not any(sequence.needs_another_round for sequence in plan.decodes):
            plan.decodes = []
        sending = bool(plan.tiles or plan.decodes)
        riders = self._riders(plan)
        if sending:
            self._send(plan, riders, was_idle)
        self._read_all_but(self._steps_ahead(plan, riders) if sending else 0)
        for sequence, error in self.image_feed.end_step(idle=not sending).items():
            self.ledger.fail([sequence], error)

    def forget_prefixes(self) -> None:
        self.scheduler.pool.evict_unused()
        self.runner.image_rows.clear()

    def pause(self) -> None:
        """Takes every request off the device. Each resumes as after any preemption, so it needs
        no page from before, and the weights may change meanwhile."""
        self.paused = True
        self._read_all_but(0)
        self.scheduler.preempt_all()

    def recover(self, error: Exception) -> None:
        """A failed step costs the requests that had state on the device. Waiting ones go on."""
        self.ledger.fail(list(self.scheduler.running), error)
        waiting = self.scheduler.waiting
        if self.offloader is not None:
            self.offloader.clear()
        self.scheduler = self._new_scheduler()
        for queue in waiting.values():
            for sequence in queue:
                self.scheduler.add(sequence)
        self._pipeline = Pipeline(self._clock)
        self.image_feed.end_step(idle=False)
        self.runner.reset()

    def _new_scheduler(self) -> Scheduler:
        buckets = self.runner.buckets
        expands = self.runner.weights.target.expands_prompts()
        return Scheduler(
            slots=buckets.max_num_seqs,
            pages=self.runner.pages,
            budget=PassBudget(
                buckets.usual_tiles, buckets.long_tiles, expands, buckets.rider_tiles
            ),
            round_tokens=buckets.shapes[-1].longest_path,
            # The round in flight and the next, and on a GPU a plain one between them.
            lookahead=2 * buckets.shapes[-1].longest_path + self.runner.weights.on_gpu,
            has_pixels=self.image_feed.is_ready,
            host=None if self.offloader is None else self.offloader.pages,
        )

    def _plan(self) -> StepPlan:
        """Also sends the copies to and from host memory that must come before the plan's steps."""
        if (offloader := self.offloader) is None:
            return self.scheduler.schedule()
        has_streams = any(sequence.decoding for sequence in self.scheduler.running)
        offloader.note_arrivals(wait=not has_streams and not self._pipeline.steps)
        plan = self.scheduler.schedule()
        if (copies := offloader.pages.end_step()) == Copies():
            return plan
        with self._pipeline.dispatching():
            report = offloader.send(copies)
        # As a pass of no prompt, so that `auto` does not take their time for a round's.
        self._pipeline.add(SentPrefill(report, set(), [], []))
        return plan

    def _admit_compiled_grammars(self) -> None:
        self.grammar_queue.start_compiling(chain.from_iterable(self.scheduler.waiting.values()))
        for sequence, error in self.grammar_queue.finished(idle=self.scheduler.idle):
            if error is None:
                self.grammar_queue.remove(sequence)
                self.scheduler.add(sequence)
            else:
                self.ledger.fail([sequence], error)

    def _remove(self, sequence: Sequence) -> None:
        holder = self.grammar_queue if sequence in self.grammar_queue.pending else self.scheduler
        holder.remove(sequence)

    def _steps_ahead(self, plan: StepPlan, riders: list[Sequence]) -> int:
        """Those that stay unread, once this plan has been sent."""
        newest = self._pipeline.steps[-1]
        if plan.tiles or not isinstance(newest, SentRound):
            # The rest of a round that rides along is too short to keep the device busy.
            return 2 if riders else 1
        nodes = len(newest.members) * (newest.choice.budget + 1)
        return rounds_ahead(nodes, on_gpu=self.runner.weights.on_gpu)

    def _riders(self, plan: StepPlan) -> list[Sequence]:
        """Those whose round the prefill pass verifies. One that starts in it joins the next."""
        starting = {start.sequence for start in plan.starts}
        streams = [each for each in plan.decodes if each not in starting] if plan.tiles else []
        return streams if self.runner.buckets.rides_along(len(streams), len(plan.tiles)) else []

    def _send(self, plan: StepPlan, riders: list[Sequence], was_idle: bool) -> None:
        for start in plan.starts:
            self._tuner.start(start.sequence.held_slot)
        decodes = [] if riders else plan.decodes
        rows, mode, *trees = self._decide(partial(self._choose, decodes, was_idle))
        batch = Batch(rows, Mode(mode))
        scoring = any(sequence.tokens_to_score(page) for sequence, page in plan.tiles)
        images = any(sequence.images for sequence, _ in plan.tiles)
        if not self.runner.is_prepared(batch, scoring=scoring, images=images):
            # A step that ended while this compiles would seem to have taken no time.
            jax.block_until_ready([step.report for step in self._pipeline.steps])
            self.runner.prepare([batch], scoring=scoring, images=images)
        if riders and (size := self.runner.buckets.riders):
            with self._pipeline.dispatching():
                opened = self.runner.open_round(riders, size, riding=True)
        if plan.tiles:
            with self._pipeline.dispatching():
                sent = self._send_prefill(plan, riders, batch.mode, scoring)
            self._pipeline.add(sent)
        if riders:  # `auto` neither chooses such a round nor learns from its time
            choice = TreeChoice(opened.size.tree.budget)
            self._close_round(riders, opened, batch.mode, choice, None, rode=True)
        if decodes:
            self._send_round(decodes, batch, TreeChoice(*trees))

    def _choose(self, decodes: list[Sequence], was_idle: bool) -> list[Any]:
        """The batch and the trees, as JSON. Measured times decide them, so only one host may."""
        batch = self._batches.choose(self.scheduler.running, len(decodes), was_idle=was_idle)
        offered = [size.tree.budget for size in self.runner.buckets.round_sizes_for(batch.size)]
        choice = TreeChoice(offered[0])
        if decodes and (workload := self._workload(batch, decodes)) is not None:
            left = {sequence.held_slot: sequence.tokens_left for sequence in decodes}
            others_wait = bool(self.scheduler.waiting)
            choice = self._tuner.choose(workload, offered, left, others_wait=others_wait)
        return [*batch, *choice]

    def _workload(self, batch: Batch, decodes: list[Sequence]) -> Workload | None:
        """None if the budget is fixed. Masks may make the host the slower side of a round."""
        if len(self.runner.buckets.shapes) == 1:
            return None
        kind = batch, any(sequence.matcher for sequence in decodes)
        return workload_of(kind, [len(sequence.token_ids) for sequence in decodes])

    def _send_prefill(
        self, plan: StepPlan, riders: list[Sequence], mode: Mode, scoring: bool
    ) -> SentPrefill:
        runner = self.runner
        began = time.monotonic()
        report = runner.prefill(plan.tiles, self.image_feed.encode(plan.tiles), riders)
        scored = []
        if scoring:
            report = runner.score(plan.tiles)
            scored = [(Member.of(sequence), page) for sequence, page in plan.tiles]
        self.counters.prefill_tokens += sum(len(s.page_tokens(page)) for s, page in plan.tiles)
        starts = []
        for start in plan.starts:
            masks = start_masks(start.sequence, runner.limits.vocab_size)
            first = runner.start(start, plan.tiles[start.tile], mode, masks)
            starts.append((Member.of(start.sequence), first))
        sequences = {sequence for sequence, _ in (*plan.tiles, *plan.starts)}
        for sequence in sequences:
            sequence.scheduled_at = sequence.scheduled_at or began
        return SentPrefill(report, sequences, starts, scored)

    def _send_round(self, decodes: list[Sequence], batch: Batch, choice: TreeChoice) -> None:
        runner = self.runner
        sizes = runner.buckets.round_sizes_for(batch.size)
        [size] = (each for each in sizes if each.tree.budget == choice.budget)
        with self._pipeline.dispatching():
            opened = runner.open_round(decodes, size, choice.prices)
        self._close_round(decodes, opened, batch.mode, choice, self._workload(batch, decodes))

    def _close_round(
        self,
        decodes: list[Sequence],
        opened: OpenRound,
        mode: Mode,
        choice: TreeChoice,
        workload: Workload | None,
        *,
        rode: bool = False,
    ) -> None:
        runner = self.runner
        members = list(map(Member.of, decodes))
        for sequence in decodes:
            sequence.passes_in_flight += 1
        masks = None
        if any(sequence.matcher for sequence in decodes):
            self._read_all_but(int(rode))  # a mask follows from every earlier token
            masks = tree_masks(staying(members), opened, runner.limits.vocab_size, self._decide)
        with self._pipeline.dispatching():
            report, result = runner.close_round(opened, mode, masks)
        self._pipeline.add(SentRound(report, members, choice, workload, result, rode))

    def _read_all_but(self, newest: int) -> None:
        while len(self._pipeline.steps) > newest:
            sent, seconds = self._pipeline.collect(lambda sent: sent.report.block_until_ready())
            if isinstance(sent, SentPrefill):
                self._read_prefill(sent, seconds)
                self._pass_seconds = seconds
            else:
                self._read_round(sent, seconds + sent.rode * self._pass_seconds)
            self.ledger.flush()

    def _read_prefill(self, sent: SentPrefill, seconds: float) -> None:
        for sequence in sent.sequences:
            sequence.prefill_seconds += seconds
        for sequence, scores in sent.scores():
            self.ledger.record_prompt_scores(sequence, scores)
        for sequence, row in sent.first_tokens():
            self.scheduler.extend(sequence, row.tokens)
            self.ledger.record(sequence, row, Delta(sequence.index))

    def _read_round(self, sent: SentRound, seconds: float) -> None:
        if not (live := staying(sent.members)):
            return
        report = np.asarray(sent.report)
        rows = read_rows(report)
        self._batches.add_round(seconds)
        if sent.workload is not None:
            slots = [sequence.held_slot for sequence in live.values()]
            outcomes = read_outcomes(report[list(live)])
            self._tuner.learn(sent.workload, sent.choice, slots, outcomes, seconds)
        result = None if sent.result is None else jax.device_get(sent.result)
        for index, sequence in live.items():
            row = rows[index]
            if row.tokens:
                sequence.rounds += 1
                self._count_drafts(sent.choice, len(row.tokens))
            delta = Delta(
                sequence.index,
                from_round=bool(row.tokens),
                budget=sent.choice.budget,
                round_seconds=seconds,
                tree=None if result is None else jax.tree.map(itemgetter(index), result),
            )
            self.scheduler.extend(sequence, row.tokens)
            self.ledger.record(sequence, row, delta)

    def _count_drafts(self, choice: TreeChoice, tokens: int) -> None:
        if choice.budget and not choice.trial:
            self.counters.drafted_rounds += 1
            self.counters.accepted_drafts += tokens - 1

    def _clock(self) -> float:
        """Wall time that stands still while programs compile."""
        return time.perf_counter() - self.runner.compile_seconds

"""The passes that the device has been given, and the host has not read yet."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.engine.auto.budget import Workload
from kdtree_jax.engine.auto.tuner import TreeChoice
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.runner.report import Report, RowReport, read_rows, read_scores
from kdtree_jax.scheduler.sequence import Sequence


def rounds_ahead(nodes: int, *, on_gpu: bool) -> int:
    """How many rounds stay on the device while the host reads an earlier one.

    Python and then XLA's own thread take about as long to send a single node's round as a GPU
    takes to run it. With a second round ahead, those two threads work at the same time.
    """
    return 2 if on_gpu and nodes == 1 else 1


class Member(NamedTuple):
    """A sequence as it was when a pass took it along."""

    sequence: Sequence
    preemptions: int

    @classmethod
    def of(cls, sequence: Sequence) -> "Member":
        return cls(sequence, sequence.preemptions)

    @property
    def stayed(self) -> bool:
        """If it has ended or been preempted since, that pass's result is of no use to it."""
        return self.sequence.slot is not None and self.sequence.preemptions == self.preemptions


def staying(members: list[Member]) -> dict[int, Sequence]:
    """By row."""
    return {row: member.sequence for row, member in enumerate(members) if member.stayed}


class SentPrefill(NamedTuple):
    report: jax.Array
    sequences: set[Sequence]
    starts: list[tuple[Member, Report]]
    scored: list[tuple[Member, int]]  # if any tile is scored: each tile's sequence and page

    def scores(self) -> Iterator[tuple[Sequence, Scores]]:
        """A page at a time, in each prompt's order."""
        for tile, (member, page) in enumerate(self.scored):
            if member.stayed and (tokens := member.sequence.tokens_to_score(page)):
                yield member.sequence, read_scores(np.asarray(self.report)[tile, : len(tokens)])

    def first_tokens(self) -> Iterator[tuple[Sequence, RowReport]]:
        for member, report in self.starts:
            if member.stayed:
                yield member.sequence, read_rows(np.asarray(report))[0]


class SentRound(NamedTuple):
    report: Report
    members: list[Member]  # by row
    choice: TreeChoice
    workload: Workload | None  # None if `auto` did not choose this round
    result: RoundResult | None  # if the engine was made to show its trees
    rode: bool  # whether the prefill pass before it verified its trees


class Pipeline[Sent]:
    """Holds the passes in order, and shares out the time among those that overlap.

    A pass is charged its own dispatches, and whatever else goes by while it is the oldest. That is
    its device time if a dispatch returns at once, and also if it blocks until the pass has run.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.steps = deque[Sent]()
        self._clock = clock
        self._dispatch_seconds = deque[float]()  # of each of the steps
        self._unadded_seconds: float | None = None  # of the pass that is being sent
        self._charged_until = 0.0

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """Times one dispatch of the pass that will be added next."""
        start = self._clock()
        if not self.steps and self._unadded_seconds is None:
            self._charged_until = start  # idle time is nobody's
        yield
        seconds = self._clock() - start
        self._charged_until += seconds
        self._unadded_seconds = (self._unadded_seconds or 0.0) + seconds

    def add(self, sent: Sent) -> None:
        self.steps.append(sent)
        self._dispatch_seconds.append(self._unadded_seconds or 0.0)
        self._unadded_seconds = None

    def collect(self, wait: Callable[[Sent], Any]) -> tuple[Sent, float]:
        """The oldest pass, once it has run, and its seconds."""
        sent = self.steps.popleft()
        wait(sent)
        since = self._charged_until
        self._charged_until = self._clock()
        return sent, self._dispatch_seconds.popleft() + self._charged_until - since

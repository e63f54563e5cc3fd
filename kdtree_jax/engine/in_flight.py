"""What the engine thread remembers of a step that it has sent and not yet read."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.engine.auto.budget import Workload
from kdtree_jax.engine.auto.tuner import TreeChoice
from kdtree_jax.engine.delta import Delta
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.runner.report import Reports, RowReport, StepReport, read_scores
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.matcher import Mask


class Member(NamedTuple):
    """A sequence as it was when a step took it along."""

    sequence: Sequence
    restarts: int

    @classmethod
    def of(cls, sequence: Sequence) -> "Member":
        return cls(sequence, sequence.restarts)

    @property
    def stayed(self) -> bool:
        """If it has ended or restarted since, that step's result is of no use."""
        return self.sequence.slot is not None and self.sequence.restarts == self.restarts


def staying(members: list[Member]) -> dict[int, Sequence]:
    """By row."""
    return {row: member.sequence for row, member in enumerate(members) if member.stayed}


class SentPrefill(NamedTuple):
    result: jax.Array
    sequences: set[Sequence]
    starts: list[tuple[Member, Reports]]
    scored: list[tuple[Member, int]]  # if any tile is scored: each tile's sequence and page

    def scores(self) -> Iterator[tuple[Sequence, Scores]]:
        """A page at a time, in each prompt's order."""
        for tile, (member, page) in enumerate(self.scored):
            if member.stayed and (tokens := member.sequence.tokens_to_score(page)):
                yield member.sequence, read_scores(np.asarray(self.result)[tile, : len(tokens)])

    def first_tokens(self) -> Iterator[tuple[Sequence, RowReport]]:
        for member, reports in self.starts:
            if member.stayed:
                yield member.sequence, StepReport(reports).rows()[0]


class SentRounds(NamedTuple):
    result: Reports
    members: list[Member]  # by row
    choice: TreeChoice
    workload: Workload | None  # None if `auto` did not choose this step
    trees: RoundResult | None
    held: dict[int, Mask] | None = None  # by row

    def deltas(
        self, rows: list[RowReport], seconds: float
    ) -> Iterator[tuple[Sequence, RowReport, Delta]]:
        """Each delta has only what describes the rounds."""
        trees = jax.device_get(self.trees)
        for row, sequence in staying(self.members).items():
            ran = [index for index, count in enumerate(rows[row].counts) if count]
            delta = Delta(
                request=sequence.index,
                round_counts=[rows[row].counts[index] for index in ran],
                budget=self.choice.budget,
                round_seconds=seconds,
                trees=[jax.tree.map(itemgetter((i, row)), trees) for i in ran] if trees else (),
            )
            yield sequence, rows[row], delta

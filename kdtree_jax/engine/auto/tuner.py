"""Chooses each round's budget and prices for the most tokens a second. It has no clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kdtree_jax.engine.auto.acceptance import Acceptance
from kdtree_jax.engine.auto.budget import BudgetPolicy, Outlook, RoundTime, Workload, pacing_rows
from kdtree_jax.engine.auto.prices import NodeCost
from kdtree_jax.runner.report import RoundOutcomes

_SMOOTHING = 0.25  # the weight of a round in a running mean
_LEAST_SAVING = 0.1  # of a round's time; where cutting every tree saves less, noise sets the price
UNAFFORDABLE = 2.0  # tokens; no node brings more than one


class TreeChoice(NamedTuple):
    budget: int
    prices: list[list[float]] | None = None  # of each row's nodes, in tokens; None cuts nothing
    trial: bool = False  # of what nodes cost, which says nothing about the drafts


class _Recent(NamedTuple):
    """Running means over one budget's rounds."""

    nodes: float  # in one row's tree
    seconds: float


class Tuner:
    """With an `expert_share` of 0, padded nodes save nothing, so no tree is cut."""

    def __init__(self, budgets: Sequence[int], *, slots: int, expert_share: float = 0.0) -> None:
        self._policy = BudgetPolicy()
        self._acceptance = Acceptance(budgets, slots)
        self._cost = NodeCost(expert_share) if expert_share else None
        self._recent: dict[int, _Recent] = {}

    def start(self, slot: int) -> None:
        """A request has begun to decode there."""
        self._acceptance.restart(slot)

    def choose(
        self,
        workload: Workload,
        offered: Sequence[int],
        tokens_left: Mapping[int, int],
        *,
        others_wait: bool,
    ) -> TreeChoice:
        """`tokens_left` has the batch's rows in order, by slot."""
        pacing = pacing_rows(tokens_left, others_wait=others_wait)
        slots = list(tokens_left)
        budget = self._choose_budget(workload, offered, slots, pacing)
        if self._cost is None or not budget:
            return TreeChoice(budget)
        if self._cost.wants_a_trial():
            return TreeChoice(budget, [[UNAFFORDABLE] * (budget + 1)] * len(slots), trial=True)
        return TreeChoice(budget, self._prices(self._cost, budget, slots))

    def learn(
        self,
        workload: Workload,
        choice: TreeChoice,
        slots: list[int],
        outcomes: RoundOutcomes,
        seconds: float,
    ) -> None:
        if not choice.trial:
            self._acceptance.add(slots, choice.budget, outcomes)
        if not outcomes.nodes.any():
            return  # rounds in which every row had ended are cheap, and would flatter their budget
        share = self._share_read(int(outcomes.nodes.sum()))
        if self._cost is not None and choice.budget:
            self._cost.add_time((workload, choice.budget), share, seconds)
        if choice.trial:
            return
        self._policy.add_time(workload, choice.budget, RoundTime(seconds, share))
        now = _Recent(float(outcomes.nodes[outcomes.nodes > 0].mean()), seconds)
        before = self._recent.get(choice.budget, now)
        recent = _Recent(*(a + _SMOOTHING * (b - a) for a, b in zip(before, now, strict=True)))
        self._recent[choice.budget] = recent

    def _choose_budget(
        self, workload: Workload, offered: Sequence[int], slots: list[int], pacing: list[int]
    ) -> int:
        tokens = self._acceptance.tokens_a_round(pacing)
        if self._cost is None:
            return self._policy.choose(workload, {b: Outlook(tokens[b], 0) for b in offered}, 0)
        nodes = self._acceptance.nodes_a_round(slots)
        outlooks = {}
        for budget in offered:
            share = self._share_read(len(slots) * nodes[budget])
            outlooks[budget] = Outlook(tokens[budget], share)
            # A larger tree would be cut at the same node. Until nodes have a price, all are full.
            if budget and (self._cost.learning or not self._acceptance.fills(slots, budget)):
                break
        return self._policy.choose(workload, outlooks, self._cost.all_experts_seconds)

    def _share_read(self, nodes: float) -> float:
        return 0.0 if self._cost is None else float(self._cost.share_read(np.array(nodes)))

    def _prices(self, cost: NodeCost, budget: int, slots: list[int]) -> list[list[float]] | None:
        """A node's price is the tokens that the batch would make in the time that it takes."""
        if (recent := self._recent.get(budget)) is None:
            return None
        rows = len(slots)
        roots, full = cost.share_read(np.array([rows, rows * (budget + 1)]))
        if cost.all_experts_seconds * (full - roots) < _LEAST_SAVING * recent.seconds:
            return None
        nodes = (rows - 1) * recent.nodes + np.arange(budget + 2)
        node_seconds = cost.all_experts_seconds * np.diff(cost.share_read(nodes))
        rate = rows * self._acceptance.tokens_a_round(slots)[budget] / recent.seconds
        return (rate * node_seconds / self._acceptance.trust(slots)[:, None]).tolist()

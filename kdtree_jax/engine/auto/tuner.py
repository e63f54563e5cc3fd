"""Chooses each step's budget and prices for the most tokens a second. It has no clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from kdtree_jax.engine.auto.acceptance import Acceptance, RoundOutcomes
from kdtree_jax.engine.auto.budget import BudgetPolicy, Workload, pacing_rows
from kdtree_jax.engine.auto.prices import NodeCost
from kdtree_jax.engine.buckets import Rounds

_SMOOTHING = 0.25  # the weight of a step in a running mean
_LEAST_SAVING = 0.1  # of a round's time; where cutting every tree saves less, noise sets the price
_UNAFFORDABLE = 2.0  # tokens; no node brings more than one


class TreeChoice(NamedTuple):
    budget: int
    prices: Float32[np.ndarray, "rows Q"] | None = None  # in tokens; None cuts nothing
    trial: bool = False  # of what nodes cost, which says nothing about the drafts


class _Recent(NamedTuple):
    """Running means over one budget's rounds."""

    nodes: float  # in one row's tree
    seconds: float


class Tuner:
    """With an `expert_share` of 0, padded nodes save nothing, so no tree is cut."""

    def __init__(
        self, budgets: Sequence[int], rounds: Rounds, *, slots: int, expert_share: float = 0.0
    ) -> None:
        self._policy = BudgetPolicy(rounds)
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
        budget = self._policy.choose(workload, offered, self._acceptance.tokens_a_round(pacing))
        if self._cost is None or not budget:
            return TreeChoice(budget)
        if self._cost.wants_a_trial():
            prices = np.full((len(tokens_left), budget + 1), _UNAFFORDABLE, np.float32)
            return TreeChoice(budget, prices, trial=True)
        return TreeChoice(budget, self._prices(self._cost, budget, list(tokens_left)))

    def learn(
        self,
        workload: Workload,
        choice: TreeChoice,
        slots: list[int],
        outcomes: RoundOutcomes,
        seconds: float,
    ) -> None:
        """`seconds` are a round's."""
        if not choice.trial:
            self._acceptance.add(slots, choice.budget, outcomes)
        if not outcomes.nodes[-1].any():
            return  # rounds in which every row had ended are cheap, and would flatter their budget
        if self._cost is not None and choice.budget:
            seconds = self._learn_cost(self._cost, workload, choice, outcomes, seconds)
        if not choice.trial:
            self._policy.add_time(workload, choice.budget, seconds)

    def _learn_cost(
        self,
        cost: NodeCost,
        workload: Workload,
        choice: TreeChoice,
        outcomes: RoundOutcomes,
        seconds: float,
    ) -> float:
        """Returns the time that the round would have taken with trees of their usual size."""
        share = float(cost.share_read(outcomes.nodes.sum(1)).mean())
        cost.add_time((workload, choice.budget), share, seconds)
        if choice.trial:
            return seconds
        now = _Recent(float(outcomes.nodes[outcomes.nodes > 0].mean()), seconds)
        before = self._recent.get(choice.budget, now)
        recent = _Recent(*(a + _SMOOTHING * (b - a) for a, b in zip(before, now, strict=True)))
        self._recent[choice.budget] = recent
        usual_share = float(cost.share_read(np.array(recent.nodes * outcomes.nodes.shape[1])))
        return seconds + cost.all_experts_seconds * (usual_share - share)

    def _prices(
        self, cost: NodeCost, budget: int, slots: list[int]
    ) -> Float32[np.ndarray, "rows Q"] | None:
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
        return (rate * node_seconds / self._acceptance.trust(slots)[:, None]).astype(np.float32)

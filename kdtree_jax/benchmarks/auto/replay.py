"""Replays recorded drafts on a made-up clock. Results are tokens a second.

The costs are a fit to Kimi's rounds at 4k on an H100, with an estimate of the communication. A
padded node is taken to cost nothing.
"""

from collections import deque
from typing import Any

import numpy as np

from kdtree_jax.benchmarks.auto.drafts import Draft
from kdtree_jax.decode.tree_cut import nodes_worth_keeping
from kdtree_jax.engine.auto.budget import workload_of
from kdtree_jax.engine.auto.tuner import TreeChoice, Tuner
from kdtree_jax.runner.buckets import gpu_budgets
from kdtree_jax.runner.report import RoundOutcomes

_EXPERTS = 384
_EXPERT_SHARE = 8 / 384
_DEPTH = 7
_PLAIN_SECONDS = 4.31e-3
_TREE_SECONDS = 5.82e-3
_EXPERT_SECONDS = 74e-6
_ROW_SECONDS = 0.11e-3  # for each row after the first, mostly its attention

Requests = list[list[Draft]]


def round_seconds(budget: int, nodes: int, rows: int = 1) -> float:
    """`nodes` are those of all rows together."""
    experts = _EXPERTS * (1 - (1 - _EXPERT_SHARE) ** nodes)
    fixed = _TREE_SECONDS if budget else _PLAIN_SECONDS
    return fixed + _EXPERT_SECONDS * experts + _ROW_SECONDS * (rows - 1)


def replay_fixed(requests: Requests, budget: int, slots: int = 1) -> float:
    return _replay(requests, slots, Tuner([budget], slots=slots), [budget])


def replay_auto(requests: Requests, slots: int = 1, *, prices: bool = True) -> float:
    """The engine's own tuner. Without `prices` it only chooses a budget, and cuts no tree."""
    budgets = list(gpu_budgets(_DEPTH))
    tuner = Tuner(budgets, slots=slots, expert_share=_EXPERT_SHARE * prices)
    return _replay(requests, slots, tuner, budgets)


def _replay(requests: Requests, slots: int, tuner: Tuner, budgets: list[int]) -> float:
    """As in the engine, a waiting request takes a free slot, and the tuner learns a round late."""
    waiting = deque(requests)
    running: dict[int, list[Draft]] = {}  # by slot, the drafts that are still to come
    unread = deque[Any]()
    seconds = 0.0
    while waiting or running:
        for slot in range(slots):
            if waiting and slot not in running:
                running[slot] = waiting.popleft()
                tuner.start(slot)
        workload = workload_of("replay", [0] * len(running))
        left = {slot: len(drafts) for slot, drafts in running.items()}
        choice = tuner.choose(workload, budgets, left, others_wait=bool(waiting))
        outcomes = _round([drafts[0] for drafts in running.values()], choice)
        cost = round_seconds(choice.budget, int(outcomes.nodes.sum()), len(running))
        seconds += cost
        unread.append((workload, choice, list(running), outcomes, cost))
        if len(unread) > 1:
            tuner.learn(*unread.popleft())
        emitted = zip(running.items(), (outcomes.paths >= 0).sum(1), strict=True)
        running = {slot: drafts[count:] for (slot, drafts), count in emitted if drafts[count:]}
    return sum(map(len, requests)) / seconds


def _round(drafts: list[Draft], choice: TreeChoice) -> RoundOutcomes:
    rows = []
    for row, draft in enumerate(drafts):
        odds: Any = draft.probabilities[: choice.budget + 1]
        prices: Any = None if choice.prices is None else np.array(choice.prices[row])
        nodes = len(odds) if prices is None else int(nodes_worth_keeping(odds, prices))
        path = [node for node in draft.path if node < nodes]
        rows.append((path + [-1] * (_DEPTH + 1 - len(path)), True, nodes, odds[:nodes].sum()))
    return RoundOutcomes(*map(np.array, zip(*rows, strict=True)))

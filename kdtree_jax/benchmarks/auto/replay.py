"""Replays recorded drafts one request at a time, on a made-up clock. Results are tokens a second.

The costs are a fit to Kimi's rounds on an H100, with an estimate of the communication. A padded
node is taken to cost nothing.
"""

from collections import deque
from typing import Any

import numpy as np

from kdtree_jax.benchmarks.auto.drafts import Draft
from kdtree_jax.decode.tree_cut import nodes_worth_keeping
from kdtree_jax.engine.auto.acceptance import RoundOutcomes
from kdtree_jax.engine.auto.budget import workload_of
from kdtree_jax.engine.auto.tuner import TreeChoice, Tuner
from kdtree_jax.runner.buckets import GPU_ROUNDS, gpu_budgets

_EXPERTS = 384
_EXPERT_SHARE = 8 / 384
_DEPTH = 7
_PLAIN_SECONDS = 4.9e-3
_TREE_SECONDS = 5.82e-3
_EXPERT_SECONDS = 74e-6


def round_seconds(budget: int, nodes: int) -> float:
    experts = _EXPERTS * (1 - (1 - _EXPERT_SHARE) ** nodes)
    return _TREE_SECONDS + _EXPERT_SECONDS * experts if budget else _PLAIN_SECONDS


def replay_fixed(requests: list[list[Draft]], budget: int) -> float:
    seconds = 0.0
    for drafts in requests:
        position = 0
        while position < len(drafts):
            position += sum(node <= budget for node in drafts[position].path)
            seconds += round_seconds(budget, budget + 1)
    return sum(map(len, requests)) / seconds


def replay_auto(requests: list[list[Draft]]) -> float:
    """The engine's own tuner. As on a GPU, it chooses once a step and learns a step late."""
    budgets = gpu_budgets(_DEPTH)
    tuner = Tuner(budgets, GPU_ROUNDS, slots=1, expert_share=_EXPERT_SHARE)
    workload = workload_of("one row", [0])
    seconds = 0.0
    for drafts in requests:
        tuner.start(0)
        unread = deque[Any]()
        position = 0
        while position < len(drafts):
            choice = tuner.choose(workload, budgets, {0: len(drafts) - position}, others_wait=False)
            outcomes = _step(drafts[position:], choice)
            times = [round_seconds(choice.budget, nodes) for nodes in outcomes.nodes[:, 0]]
            position += int((outcomes.paths >= 0).sum())
            seconds += sum(times)
            unread.append((choice, [0], outcomes, float(np.mean(times))))
            if len(unread) > 1:
                tuner.learn(workload, *unread.popleft())
    return sum(map(len, requests)) / seconds


def _step(drafts: list[Draft], choice: TreeChoice) -> RoundOutcomes:
    """It ends with the request, as the fixed budgets' rounds do."""
    rounds: list[Any] = []
    position = 0
    while position < len(drafts) and len(rounds) < GPU_ROUNDS.at(choice.budget):
        odds: Any = drafts[position].probabilities[: choice.budget + 1]
        prices: Any = choice.prices
        nodes = len(odds) if prices is None else int(nodes_worth_keeping(odds, prices[0]))
        path = [node for node in drafts[position].path if node < nodes]
        position += len(path)
        rounds.append((path + [-1] * (_DEPTH + 1 - len(path)), True, nodes, odds[:nodes].sum()))
    return RoundOutcomes(*(np.array(column)[:, None] for column in zip(*rounds, strict=True)))

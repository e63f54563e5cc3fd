"""How well each running request's drafts are accepted. No request is judged by earlier ones."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from kdtree_jax.runner.report import RoundOutcomes

_MEMORY = 1 - 1 / 64  # the share of the counts that outlives a round
# A new request starts as if it had had a few good rounds, so that it gets to show its own.
_FIRST_TREE = 1.5, 6.0  # tokens without a tree, and with the smallest
_LARGER_TREE = 16.0, 20.0  # tokens with a tree, and with the next larger
_TRUST = 3.0  # accepted drafts that count for the drafter's probabilities being right
_UNSEEN_ROUNDS = 0.5  # made-up ones, which count beside those that show the trees' sizes
_NEARLY_FULL = 0.9  # of a tree's nodes


class Acceptance:
    """Kept by slot, in arrays, since a wide batch reports hundreds of paths a second."""

    def __init__(self, budgets: Sequence[int], slots: int) -> None:
        self._budgets = np.array(budgets)
        # For each budget but the first, what the next smaller one and it got from the same rounds.
        pairs = [_LARGER_TREE if smaller else _FIRST_TREE for smaller in budgets[:-1]]
        self._start = np.reshape(pairs, (-1, 2))
        self._paired = np.tile(self._start, (slots, 1, 1))
        self._drafts = np.zeros((slots, 2))  # promised and accepted
        self._sizes = np.zeros((slots, len(budgets), 2))  # at each budget, rounds and their nodes

    def restart(self, slot: int) -> None:
        self._paired[slot] = self._start
        self._drafts[slot] = 0
        self._sizes[slot] = 0

    def add(self, slots: list[int], budget: int, outcomes: RoundOutcomes) -> None:
        """A best-first tree starts with every smaller one, so it shows what those would get."""
        paths = np.where(outcomes.whole[:, None], outcomes.paths, -1)[..., None]
        tokens = ((paths >= 0) & (paths <= self._budgets)).sum(1)
        shown = self._budgets[:, None] <= budget
        pairs = np.stack([tokens[:, :-1], tokens[:, 1:]], -1) * shown[1:]
        # The floor keeps a long run of plain rounds from fading the counts to nothing.
        paired = self._paired[slots]
        self._paired[slots] = np.where(paired[..., :1] > 1e-3, _MEMORY, 1) * paired + pairs
        promised = np.where(outcomes.whole, outcomes.promised - 1, 0)
        drafts = np.stack([promised, tokens[:, -1] - tokens[:, 0]], -1)
        self._drafts[slots] = _MEMORY * self._drafts[slots] + drafts
        nodes = np.minimum(outcomes.nodes[:, None], self._budgets + 1)
        sizes = np.stack([nodes > 0, nodes], -1) * shown
        self._sizes[slots] = _MEMORY * self._sizes[slots] + sizes

    def tokens_a_round(self, slots: list[int]) -> dict[int, float]:
        """At each budget, on average over these rows."""
        paired = self._paired[slots]
        tokens = (paired[..., 1] / paired[..., 0]).cumprod(1).mean(0)
        return dict(zip(self._budgets.tolist(), [1.0, *tokens.tolist()], strict=True))

    def nodes_a_round(self, slots: list[int]) -> dict[int, float]:
        """At each budget, on average over these rows. Trees count as full until they are seen."""
        rounds, nodes = np.moveaxis(self._sizes[slots], -1, 0)
        means = (nodes + _UNSEEN_ROUNDS * (self._budgets + 1)) / (rounds + _UNSEEN_ROUNDS)
        return dict(zip(self._budgets.tolist(), means.mean(0).tolist(), strict=True))

    def fills(self, slots: list[int], budget: int) -> bool:
        """Whether these rows' trees have been seen to use nearly all of that budget."""
        [(rounds, nodes)] = self._sizes[slots].sum(0)[self._budgets == budget]
        return bool(nodes >= _NEARLY_FULL * (budget + 1) * (rounds + _UNSEEN_ROUNDS))

    def trust(self, slots: list[int]) -> Float[np.ndarray, "rows"]:
        """Accepted drafts for each that was promised. Sampling makes a drafter overconfident."""
        promised, accepted = self._drafts[slots].T
        return (accepted + _TRUST) / (promised + _TRUST)

"""What a node of a tree costs, learnt from round times."""

import statistics
from collections import deque
from collections.abc import Hashable

import numpy as np
from jaxtyping import Float

_SLOPES_NEEDED = 3
_MOST_TRIALS = 8
_TELLING_CHANGE = 0.25  # in the experts read, for two rounds' times to be compared


class NodeCost:
    """A round takes a fixed time, and more for each distinct expert that its nodes read.

    `expert_share` is the share of a layer's experts that one token picks. Routing is taken to be
    uniform, so later nodes find more of their experts read already, and cost less.
    """

    def __init__(self, expert_share: float) -> None:
        self._missed = 1 - expert_share
        self._slopes = deque[float](maxlen=15)
        self._last: tuple[Hashable, float, float] | None = None
        self._trials = 0

    def share_read(self, nodes: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Of all the experts, by a round of so many nodes."""
        return 1 - self._missed**nodes

    @property
    def all_experts_seconds(self) -> float:
        if len(self._slopes) < _SLOPES_NEEDED:
            return 0.0
        return max(statistics.median(self._slopes), 0.0)

    @property
    def learning(self) -> bool:
        return len(self._slopes) < _SLOPES_NEEDED and self._trials < 2 * _MOST_TRIALS

    def wants_a_trial(self) -> bool:
        """Whether this round's trees should be their roots alone. While all trees are full, their
        times say nothing of what a node costs, so at first every other round is such a trial."""
        if not self.learning:
            return False
        self._trials += 1
        return self._trials % 2 == 0

    def add_time(self, kind: Hashable, share: float, seconds: float) -> None:
        """Two rounds of one `kind` differ only in the share of the experts that they read."""
        if self._last is not None and self._last[0] == kind:
            _, last_share, last_seconds = self._last
            if abs(share - last_share) > _TELLING_CHANGE * max(share, last_share):
                self._slopes.append((seconds - last_seconds) / (share - last_share))
        self._last = kind, share, seconds

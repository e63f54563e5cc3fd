"""Times the few budgets that have programs, and picks the one with the most tokens a second."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_FIRST_TRIES = 2  # a program's first run is slow
_SETTLING = 16  # rounds; a shorter workload, as when a batch drains, is not worth timing
_PATIENCE = 64  # rounds until a budget whose tries brought no time is tried again
_PROBE_ALLOWANCE = 0.015  # the share of the time that may be lost to budgets that look worse
_LEAST_PROBE_COST = 0.12  # in rounds, so that near-equal budgets are not probed all the time
_CONTEXT_STEP = 1024


class Workload(NamedTuple):
    """Rounds of one program cost alike while their rows and contexts stay within a doubling."""

    program: Hashable
    row_doublings: int
    context_doublings: int


def workload_of(program: Hashable, contexts: Sequence[int]) -> Workload:
    rows = len(contexts)
    context = sum(contexts) // rows // _CONTEXT_STEP
    return Workload(program, (rows - 1).bit_length(), context.bit_length())


def pacing_rows(tokens_left: Mapping[int, int], *, others_wait: bool) -> list[int]:
    """The rows whose acceptance counts. With nobody waiting for a slot, the slow ones decide when
    the batch ends, and a tree that suits the fast ones would only delay them."""
    rows = sorted(tokens_left, key=tokens_left.__getitem__)
    return rows if others_wait else rows[len(rows) // 2 :]


class Outlook(NamedTuple):
    """What the running requests can expect of a round at one budget."""

    tokens: float  # for a row
    share_read: float  # of a layer's experts, by the whole batch


class RoundTime(NamedTuple):
    seconds: float
    share_read: float


@dataclass
class _Timing:
    """Of one budget in one workload."""

    tries: int = 0
    last_round: int = 0
    samples: deque[RoundTime] = field(default_factory=lambda: deque(maxlen=5))

    def needs_a_try(self, now: int) -> bool:
        """A try in which every request ends brings no time."""
        is_overdue = not self.samples and now - self.last_round >= _PATIENCE
        return self.tries < _FIRST_TRIES or is_overdue

    def seconds(self, share_read: float, all_experts_seconds: float) -> float:
        """Of a round that reads that share. The timed ones may have had other requests' trees."""
        times = sorted(
            each.seconds + all_experts_seconds * (share_read - each.share_read)
            for each in self.samples
        )
        # Near the fastest, since a disturbance only ever adds time.
        return max(times[len(times) // 4], 1e-9)


class BudgetPolicy:
    """Times are kept for each workload.

    Results may arrive any number of rounds late. Equal calls give equal choices.
    """

    def __init__(self) -> None:
        self._timings = defaultdict[tuple[Workload, int], _Timing](_Timing)
        self._last_timed: dict[Hashable, dict[int, _Timing]] = {}  # by program
        self._rounds = 0
        self._allowance = 0.0

    def choose(
        self, workload: Workload, offered: Mapping[int, Outlook], all_experts_seconds: float
    ) -> int:
        """`offered` is by budget."""
        timings = {budget: self._timings[workload, budget] for budget in offered}
        untried = [budget for budget in offered if timings[budget].needs_a_try(self._rounds)]
        seconds = _seconds(timings, offered, all_experts_seconds)
        earlier = _seconds(self._last_timed.get(workload.program, {}), offered, all_experts_seconds)
        if earlier and sum(timing.tries for timing in timings.values()) < _SETTLING:
            rates = _rates(earlier, offered)
            budget = max(rates, key=rates.__getitem__)
        elif untried or not seconds:
            budget = max(untried or offered)
        else:
            budget = self._best_or_probe(timings, seconds, _rates(seconds, offered))
            self._last_timed[workload.program] = timings
        self._rounds += 1
        timings[budget].tries += 1
        timings[budget].last_round = self._rounds
        return budget

    def add_time(self, workload: Workload, budget: int, time: RoundTime) -> None:
        self._timings[workload, budget].samples.append(time)

    def _best_or_probe(
        self, timings: dict[int, _Timing], seconds: dict[int, float], rates: dict[int, float]
    ) -> int:
        best = max(rates, key=rates.__getitem__)
        others = (budget for budget in rates if budget != best)
        stalest = min(others, key=lambda budget: timings[budget].last_round, default=best)
        lost = seconds[stalest] / seconds[best] * (1 - rates[stalest] / rates[best])
        self._allowance += _PROBE_ALLOWANCE
        if self._allowance < max(lost, _LEAST_PROBE_COST):
            return best
        self._allowance = 0
        return stalest


def _seconds(
    timings: dict[int, _Timing], offered: Mapping[int, Outlook], all_experts_seconds: float
) -> dict[int, float]:
    """Of a round, at the offered budgets that have been timed."""
    return {
        budget: timing.seconds(offered[budget].share_read, all_experts_seconds)
        for budget, timing in timings.items()
        if budget in offered and timing.samples
    }


def _rates(seconds: dict[int, float], offered: Mapping[int, Outlook]) -> dict[int, float]:
    return {budget: offered[budget].tokens / seconds[budget] for budget in seconds}

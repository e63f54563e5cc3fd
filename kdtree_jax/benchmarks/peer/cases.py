"""The work that both engines do. No draft is accepted, so each step of a request is one round."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kdtree_jax.benchmarks.peer.engine_process import EngineProcess, Step

CASES = ["rounds", "prefill", "samples", "agents"]
GREEDY = {"temperature": 0.0}
SAMPLED = {"temperature": 1.0, "top_p": 0.95}  # Kimi's default
_TOKEN_IDS = range(10, 20_000)
_LONG = 65_536
_HISTORY = 32_768
_GROUP = 16  # agents, or samples
_TURN_IN = 1000
_TURN_OUT = 200
_ROUNDS = 40
_SETTLING_ROUNDS = 6


class Figure(NamedTuple):
    work: str
    ms: float
    experts: int | None = None  # that a layer reads in a round


def pool_tokens(cases: Sequence[str]) -> int:
    return 590_000 if "agents" in cases else 140_000


class Cases:
    def __init__(self, engine: EngineProcess, budget: int, shrink: int = 1) -> None:
        """`shrink` divides every prompt's length."""
        self._engine = engine
        self._budget = budget
        self._shrink = shrink
        self._random = random.Random(0)

    def rounds(self) -> Iterator[Figure]:
        kind = f"budget {self._budget}" if self._budget else "plain"
        prompts = self._cached([self._text(4000) for _ in range(32)])
        for name, settings in ("greedy", GREEDY), ("sampled", SAMPLED):
            for batch in 1, 8, 32:
                yield self._round(f"{kind}, {name}: batch {batch}, 4k", prompts[:batch], settings)
        prompts = self._cached([self._text(_LONG)])
        yield self._round(f"{kind}, greedy: batch 1, 64k", prompts, GREEDY)

    def prefill(self) -> Iterator[Figure]:
        for tokens in 512, 8192:
            ms = min(self._first_token_ms(self._text(tokens)) for _ in range(3))
            yield Figure(f"first token after {tokens}", ms)
        history = self._text(_LONG)
        yield Figure(f"first token after {_LONG}", self._first_token_ms(history))
        ms = min(self._first_token_ms(history + self._text(500)) for _ in range(3))
        yield Figure(f"500 more on {_LONG} cached", ms)

    def samples(self) -> Iterator[Figure]:
        shared = self._cached([self._text(_HISTORY)]) * _GROUP
        yield self._round(f"plain, sampled: {_GROUP} samples of one 32k prompt", shared, SAMPLED)
        apart = self._cached([self._text(2048) for _ in range(_GROUP)])
        yield self._round(f"plain, sampled: batch {_GROUP}, 2k", apart, SAMPLED)

    def agents(self) -> Iterator[Figure]:
        """Each sends its next turn when its last one ends. The first turns put them out of step."""
        histories = self._cached([self._text(_HISTORY) for _ in range(_GROUP)])
        running: dict[int, list[int]] = {}
        for agent, history in enumerate(histories, 1):
            self._start_turn(running, history, _TURN_OUT * agent // _GROUP)
        self._take_turns(running)
        ms = 1e3 * self._seconds_a_turn(running)
        while running:
            if (step := self._engine.next_step()).ended:
                del running[step.request]
        yield Figure(f"{_GROUP} agents at 32k, between the ends of turns", ms)

    def _text(self, tokens: int) -> list[int]:
        """New ids for every call, so that nothing is cached by chance."""
        return self._random.choices(_TOKEN_IDS, k=max(tokens // self._shrink, 1))

    def _cached(self, prompts: list[list[int]]) -> list[list[int]]:
        self._engine.submit(prompts, [1] * len(prompts), GREEDY)
        for _ in prompts:
            self._engine.next_step()
        return prompts

    def _first_token_ms(self, prompt: list[int]) -> float:
        started, _ = self._engine.submit([prompt], [1], GREEDY)
        return 1e3 * (self._engine.next_step().at - started)

    def _round(self, work: str, prompts: list[list[int]], settings: dict[str, float]) -> Figure:
        """A first, short run compiles whatever the engine has left until now."""
        self._decode(prompts, _SETTLING_ROUNDS, settings)
        steps, experts = self._decode(prompts, _ROUNDS, settings)
        return Figure(work, 1e3 * seconds_a_round(steps), experts)

    def _decode(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float]
    ) -> tuple[list[list[Step]], int | None]:
        """Each request's steps, and the experts that a round of them all reads."""
        _, numbers = self._engine.submit(prompts, [tokens] * len(prompts), settings)
        steps: dict[int, list[Step]] = {number: [] for number in numbers}
        experts = None
        while not all(each and each[-1].ended for each in steps.values()):
            step = self._engine.next_step()
            steps[step.request].append(step)
            if experts is None and min(map(len, steps.values())) > 1:
                experts = self._engine.count_experts(len(prompts) * (self._budget + 1))
        return list(steps.values()), experts

    def _start_turn(self, running: dict[int, list[int]], history: list[int], tokens: int) -> None:
        prompt = history + self._text(_TURN_IN)
        _, [number] = self._engine.submit([prompt], [tokens], SAMPLED)
        running[number] = prompt

    def _take_turns(self, running: dict[int, list[int]], turns: int = _GROUP) -> float:
        """Returns when the last of them ended. `running` has each request's history so far."""
        while turns:
            step = self._engine.next_step()
            running[step.request] += step.token_ids
            if step.ended:
                self._start_turn(running, running.pop(step.request), _TURN_OUT)
                turns -= 1
        return step.at

    def _seconds_a_turn(self, running: dict[int, list[int]]) -> float:
        start = self._take_turns(running, 1)
        return (self._take_turns(running) - start) / _GROUP


def seconds_a_round(requests: list[list[Step]]) -> float:
    """The mean while all are running: from when the last has settled until the first ends."""
    start = max(steps[_SETTLING_ROUNDS].at for steps in requests)
    end = min(steps[-1].at for steps in requests)
    times = [step.at for step in requests[0] if start <= step.at <= end]
    if len(times) < _SETTLING_ROUNDS:
        raise RuntimeError("the requests hardly ran together, so their rounds cannot be timed")
    return (times[-1] - times[0]) / (len(times) - 1)

"""Runs a caller's requests through the engine, and gives their results in order."""

import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from kdtree_jax.client.async_submission import AsyncSubmission
from kdtree_jax.client.call import Call
from kdtree_jax.client.completion import Completion, Result
from kdtree_jax.client.output import OutputProcessor, outputs_of
from kdtree_jax.client.status import EngineStatus
from kdtree_jax.client.submission import Delivery, Observer, Submission
from kdtree_jax.client.weight_updates import WeightUpdates
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.round import RoundResult
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.delta import Delta, NonFiniteLogitsError
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.stored import HEAD
from kdtree_jax.text.transcript import Piece

# Called after each of a request's rounds, with its number and that request's row of the result.
RoundObserver = Callable[[int, RoundResult], None]

_ROUNDS_TO_JUDGE_A_DRAFTER = 16
_PROGRESS_DELAY_SECONDS = 2
# Results come out in order, so a long request holds back those after it. This many for each slot
# may be started meanwhile, which keeps the batch full and memory bounded.
_LOOKAHEAD = 32
_engines_process: int | None = None  # the one that made the first engine


class EngineClient:
    """Any number of threads may use it at once. Dropping it closes the engine."""

    def __init__(
        self,
        config: EngineConfig,
        observer: RoundObserver | None = None,
        weights: Weights | None = None,
    ) -> None:
        _refuse_a_forked_child()
        self.config = config
        self.backends = config.blueprint.kernel_backends()
        self._observer = observer
        runner = config.make_runner(weights or config.blueprint.load(), with_trees=bool(observer))
        self._engine = Engine(runner, prefix_caching=config.prefix_caching)
        has_own_head = HEAD in named_parameters(runner.weights.target)
        self._weight_updates = WeightUpdates(
            self.engine, config.blueprint, has_own_head=has_own_head
        )
        weakref.finalize(self, self.engine.close, patient=False).atexit = False

    @property
    def engine(self) -> Engine:
        _refuse_a_forked_child()
        return self._engine

    @property
    def weight_updates(self) -> WeightUpdates:
        _refuse_a_forked_child()
        return self._weight_updates

    @property
    def compile_seconds(self) -> float:
        return self.engine.loop.runner.compile_seconds

    def status(self) -> EngineStatus:
        return EngineStatus.of(self._engine)

    def close(self) -> None:
        self._engine.close()

    def submit_async(
        self, outputs: list[OutputProcessor], observe: Observer, tenant: str | None = None
    ) -> AsyncSubmission:
        """Fills `outputs` in the running event loop. Close what it returns."""
        submission = AsyncSubmission(self.engine, observe, tenant)
        submission.submit(outputs)
        return submission

    def run(self, requests: Iterable[Request]) -> Generator[Piece | Result, None, None]:
        """For each sample of each request, yields its text as rounds finish and then its result.

        Closing the iterator aborts whatever is unfinished.
        """
        deliveries = SimpleQueue[Delivery]()
        call = Call(self.engine, deliveries.put)
        try:
            outputs = outputs_of(requests, self.config.blueprint.tokenizer)
            yield from self._run(Submission(call, self._observe_round), outputs, deliveries)
        except BaseException as error:
            call.close(settle=isinstance(error, GeneratorExit))
            raise
        call.close()
        self._warn_of_a_useless_drafter()

    def results(self, requests: Iterable[Request]) -> Generator[Result, None, None]:
        return (event for event in self.run(requests) if not isinstance(event, Piece))

    def stream(self, requests: Iterable[Request]) -> Iterator[Piece | Completion]:
        """As `run`, but the first failure is raised."""
        with closing(self.run(requests)) as events:
            for event in events:
                if isinstance(event, BaseException):
                    raise event
                yield event

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        return (event for event in self.stream(requests) if isinstance(event, Completion))

    def gather(self, requests: list[Request], noun: str) -> list[Completion]:
        """All the completions, with a progress bar on a terminal if that takes a while.

        A failure is raised only at the end. It names its `noun` and index, and holds the others.
        """
        owners = [index for index, request in enumerate(requests) for _ in range(request.params.n)]
        quiet = len(owners) < 2 or not self.engine.hosts.leads or not sys.stderr.isatty()
        bar = {"unit": "sample", "delay": _PROGRESS_DELAY_SECONDS, "leave": False}
        with closing(self.results(requests)) as pending:
            results: list[Any] = list(tqdm(pending, total=len(owners), disable=quiet, **bar))
        failed = [index for index, each in enumerate(results) if isinstance(each, BaseException)]
        if not failed:
            return results
        cause = results[failed[0]]
        others = f" ({len(failed) - 1} more failed too)" if len(failed) > 1 else ""
        kind = NonFiniteLogitsError if isinstance(cause, NonFiniteLogitsError) else RuntimeError
        error: Any = kind(f"{noun} {owners[failed[0]]}: {cause}{others}")
        error.completions = [each if isinstance(each, Completion) else None for each in results]
        raise error from (None if kind is NonFiniteLogitsError else cause)

    def _run(
        self,
        submission: Submission,
        outputs: Iterator[OutputProcessor],
        deliveries: SimpleQueue[Delivery],
    ) -> Iterator[Piece | Result]:
        compiled_before = self.compile_seconds
        unread = deque[OutputProcessor]()
        while True:
            room = _LOOKAHEAD * self.config.buckets.max_num_seqs - len(unread)
            if new := list(islice(outputs, room)):
                submission.submit(new)
                unread += new
            if not unread:
                return
            output = unread.popleft()
            while True:
                if any(piece := output.take()):
                    yield piece
                if output.finish_reason is not None:
                    break
                _refuse_a_forked_child()  # a stream may have been opened before the fork
                submission.receive(deliveries.get())
            yield output.result(self.compile_seconds - compiled_before, self.backends)

    def _observe_round(self, output: OutputProcessor, delta: Delta, _: int) -> None:
        if self._observer is not None and delta.from_round and delta.tree is not None:
            self._observer(output.rounds, delta.tree)

    def _warn_of_a_useless_drafter(self) -> None:
        counters = self.engine.loop.counters
        trained = self.config.blueprint.draft_source is not None  # ngram may rightly find nothing
        judged = counters.drafted_rounds >= _ROUNDS_TO_JUDGE_A_DRAFTER
        if trained and judged and not counters.accepted_drafts:
            warnings.warn(
                "the acceptance length is stuck at 1.0: no drafted token was accepted, so this is "
                "slower than tree_budget 0; was the drafter trained for this target?",
                stacklevel=2,
            )


def _refuse_a_forked_child() -> None:
    """A fork copies neither the engine's thread nor JAX's, so the child would wait for ever."""
    global _engines_process
    _engines_process = _engines_process or os.getpid()
    if _engines_process != os.getpid():
        raise RuntimeError(
            f"the LLM belongs to another process ({_engines_process}), and a fork of that one can "
            "neither use it nor make its own; use threads, or multiprocessing's 'spawn' method"
        )

"""Runs a caller's requests through the engine, and gives their results in order."""

import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, count, islice
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from kdtree_jax.client.completion import Completion
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.client.weight_updates import WeightUpdates
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.round import RoundResult
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.call import Call
from kdtree_jax.engine.delta import Delta, NonFiniteLogitsError
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.stored import HEAD
from kdtree_jax.text.transcript import Piece

# Called after each of a request's rounds, with its number and that request's row of the result.
RoundObserver = Callable[[int, RoundResult], None]
# A request's own failure is a result too, so that it costs no other.
Result = Completion | BaseException

_ROUNDS_TO_JUDGE_A_DRAFTER = 16
_PROGRESS_DELAY_SECONDS = 2
# Results come out in order, so a long request holds back those after it. This many for each slot
# may be started meanwhile, which keeps the batch full and memory bounded.
_LOOKAHEAD = 32


class EngineClient:
    """Any number of threads may use it at once. Dropping it closes the engine."""

    def __init__(
        self,
        config: EngineConfig,
        observer: RoundObserver | None = None,
        weights: Weights | None = None,
    ) -> None:
        self.config = config
        self.backends = config.blueprint.kernel_backends()
        self._observer = observer
        runner = config.make_runner(weights or config.blueprint.load(), with_trees=bool(observer))
        self.engine = Engine(runner, prefix_caching=config.prefix_caching)
        has_own_head = HEAD in named_parameters(runner.weights.target)
        self.weight_updates = WeightUpdates(
            self.engine, config.blueprint, has_own_head=has_own_head
        )
        weakref.finalize(self, self.engine.close, patient=False).atexit = False

    @property
    def compile_seconds(self) -> float:
        return self.engine.loop.runner.compile_seconds

    def close(self) -> None:
        self.engine.close()

    def run(self, requests: Iterable[Request]) -> Generator[Piece | Result, None, None]:
        """For each sample of each request, yields its text as rounds finish and then its result.

        Closing the iterator aborts whatever is unfinished.
        """
        deliveries = SimpleQueue[list[Delta] | BaseException]()
        call = Call(self.engine, deliveries.put)
        try:
            samples = chain.from_iterable(map(Request.samples, requests))
            yield from self._run(call, samples, deliveries)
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
        call: Call,
        requests: Iterator[Request],
        deliveries: SimpleQueue[list[Delta] | BaseException],
    ) -> Iterator[Piece | Result]:
        compiled_before = self.compile_seconds
        outputs: dict[int, OutputProcessor] = {}
        for index in count():
            room = _LOOKAHEAD * self.config.buckets.max_num_seqs - len(outputs)
            if new := list(islice(requests, room)):
                call.submit(new)
            for request in new:
                output = OutputProcessor(request, self.config.blueprint.tokenizer)
                outputs[index + len(outputs)] = output
            if not outputs:
                return
            output = outputs[index]
            while True:
                if any(piece := output.take()):
                    yield piece
                if output.finish_reason is not None:
                    break
                self._receive(deliveries.get(), outputs, call)
            del outputs[index]
            if output.request.sample == 0:
                first_sample = output
            else:
                output.take_prompt_scores(first_sample)
            compile_seconds = self.compile_seconds - compiled_before
            yield output.error or output.completion(compile_seconds, self.backends)

    def _receive(
        self, delivery: list[Delta] | BaseException, outputs: dict[int, OutputProcessor], call: Call
    ) -> None:
        if isinstance(delivery, BaseException):
            raise delivery
        for delta in delivery:
            output = outputs.get(delta.request)
            if output is None or output.finish_reason is not None:
                continue
            rounds_before = output.rounds
            output.add(delta)
            if output.finish_reason is not None and delta.finish_reason is None:
                call.abort(delta.request)
            if self._observer is not None:
                for number in range(rounds_before, output.rounds):
                    self._observer(number + 1, delta.trees[number - rounds_before])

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

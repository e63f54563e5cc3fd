"""Drives one engine for any number of callers, whose requests share its batch."""

import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from kdtree_jax.client.completion import Completion
from kdtree_jax.client.output import OutputProcessor, Piece
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.engine import RoundObserver
from kdtree_jax.engine.request import Request

_ROUNDS_TO_JUDGE_A_DRAFTER = 16
# Results come out in order, so a long request holds back those after it. This many for each slot
# may be started meanwhile, which keeps the batch full and memory bounded.
_LOOKAHEAD = 32


class EngineClient:
    def __init__(
        self,
        config: EngineConfig,
        observer: RoundObserver | None = None,
        weights: Weights | None = None,
    ) -> None:
        self._config, self._lock = config, threading.Lock()
        self._backends = config.blueprint.kernel_backends()
        self.engine = config.make_engine(weights or config.blueprint.load(), observer)

    def run(self, requests: Iterable[Request]) -> Iterator[Piece | Completion]:
        """For each request in order, yields its text as rounds finish and then its completion.

        Closing the iterator aborts whatever is unfinished.
        """
        requests, programs = iter(requests), self.engine.programs
        compiled_before, outputs = programs.compile_seconds, deque[OutputProcessor]()
        try:
            while True:
                with self._lock:
                    room = _LOOKAHEAD * self._config.buckets.max_num_seqs - len(outputs)
                    outputs.extend(map(self._start, islice(requests, room)))
                    if not outputs:
                        break
                    if outputs[0].sequence.finish_reason is None:
                        self.engine.step()
                    piece, finished = (
                        outputs[0].take(),
                        outputs[0].sequence.finish_reason is not None,
                    )
                if any(piece):
                    yield piece
                if finished:
                    output = outputs.popleft()
                    if output.sequence.error is not None:
                        raise output.sequence.error
                    yield output.completion(
                        programs.compile_seconds - compiled_before, self._backends
                    )
        finally:
            for output in outputs:
                output.sequence.abort()
        self._warn_of_a_useless_drafter()

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        return (event for event in self.run(requests) if isinstance(event, Completion))

    def _start(self, request: Request) -> OutputProcessor:
        sequence = self.engine.request(request.prompt_ids, request.params)
        output = OutputProcessor(sequence, self._config.blueprint.tokenizer, request)
        self.engine.submit(sequence)
        return output

    def _warn_of_a_useless_drafter(self) -> None:
        trained = self._config.blueprint.draft_source is not None  # ngram may rightly find nothing
        judged = self.engine.drafted_rows >= _ROUNDS_TO_JUDGE_A_DRAFTER
        if trained and judged and not self.engine.accepted_drafts:
            warnings.warn(
                "the acceptance length is stuck at 1.0: no drafted token was accepted, so this is "
                "slower than tree_budget 0; was the drafter trained for this target?",
                stacklevel=2,
            )

"""Drives one engine for any number of callers, whose requests share its batch."""

import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.completion import Completion
from kdtree_jax.engine.engine import RoundObserver
from kdtree_jax.llm.job import Job, Piece, Task
from kdtree_jax.llm.setup import Setup

_ROUNDS_TO_JUDGE_A_DRAFTER = 16
# Results come out in order, so a long request holds back those after it. This many for each slot
# may be started meanwhile, which keeps the batch full and memory bounded.
_LOOKAHEAD = 32


class Runner:
    def __init__(
        self, setup: Setup, observer: RoundObserver | None = None, weights: Weights | None = None
    ) -> None:
        self._setup, self._lock = setup, threading.Lock()
        self._backends = setup.blueprint.kernel_backends()
        self.engine = setup.make_engine(weights or setup.blueprint.load(), observer)

    def run(self, tasks: Iterable[Task]) -> Iterator[Piece | Completion]:
        """For each task in order, yields its text as rounds finish and then its completion.

        Closing the iterator aborts whatever is unfinished.
        """
        tasks, programs = iter(tasks), self.engine.programs
        compiled_before, jobs = programs.compile_seconds, deque[Job]()
        try:
            while True:
                with self._lock:
                    room = _LOOKAHEAD * self._setup.buckets.max_num_seqs - len(jobs)
                    jobs.extend(map(self._start, islice(tasks, room)))
                    if not jobs:
                        break
                    if jobs[0].request.finish_reason is None:
                        self.engine.step()
                    piece, finished = jobs[0].take(), jobs[0].request.finish_reason is not None
                if any(piece):
                    yield piece
                if finished:
                    job = jobs.popleft()
                    if job.request.error is not None:
                        raise job.request.error
                    yield job.completion(programs.compile_seconds - compiled_before, self._backends)
        finally:
            for job in jobs:
                job.request.abort()
        self._warn_of_a_useless_drafter()

    def complete(self, tasks: Iterable[Task]) -> Iterator[Completion]:
        return (event for event in self.run(tasks) if isinstance(event, Completion))

    def _start(self, task: Task) -> Job:
        request = self.engine.request(task.prompt_ids, task.params)
        job = Job(request, self._setup.blueprint.tokenizer, chat=task.chat)
        self.engine.submit(request)
        return job

    def _warn_of_a_useless_drafter(self) -> None:
        trained = self._setup.blueprint.draft_source is not None  # ngram may rightly find nothing
        judged = self.engine.drafted_rows >= _ROUNDS_TO_JUDGE_A_DRAFTER
        if trained and judged and not self.engine.accepted_drafts:
            warnings.warn(
                "the acceptance length is stuck at 1.0: no drafted token was accepted, so this is "
                "slower than tree_budget 0; was the drafter trained for this target?",
                stacklevel=2,
            )

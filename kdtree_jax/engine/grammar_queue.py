"""Holds requests back until their grammars are compiled."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kdtree_jax.errors import message_of
from kdtree_jax.hosts.agreement import Decide
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.grammar import Grammar, GrammarError
from kdtree_jax.text.grammar.matcher import Matcher

_IDLE_WAIT_SECONDS = 0.05


class GrammarQueue:
    """Each caller gets a thread, so a slow grammar delays neither the engine nor another caller.

    A matcher can be large. So besides those that run, a caller has at most one for each slot, and
    all callers together twice as many.
    """

    def __init__(self, compiler: GrammarCompiler | None, slots: int, decide: Decide) -> None:
        self.pending: dict[Sequence, Grammar] = {}
        self._compiling: dict[Sequence, Future[Matcher]] = {}  # some of the pending ones
        self._compiler = compiler
        self._slots = slots
        self._decide = decide
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def add(self, sequence: Sequence, grammar: Grammar) -> None:
        self.pending[sequence] = grammar

    def remove(self, sequence: Sequence) -> None:
        del self.pending[sequence]
        if (future := self._compiling.pop(sequence, None)) is not None:
            future.cancel()

    def start_compiling(self, waiting: Iterable[Sequence]) -> None:
        """`waiting` are the sequences that have left this queue, and wait for a slot."""
        for caller in self._threads.keys() - {sequence.caller for sequence in self._compiling}:
            self._threads.pop(caller).shutdown(wait=False)
        if len(self._compiling) == len(self.pending):
            return
        held = Counter(each.caller for each in waiting if each.matcher is not None)
        held.update(each.caller for each in self._compiling)
        for sequence, grammar in self.pending.items():
            if held.total() >= 2 * self._slots:
                return
            if sequence not in self._compiling and held[sequence.caller] < self._slots:
                self._compiling[sequence] = self._compile(sequence, grammar)
                held[sequence.caller] += 1

    def finished(self, *, idle: bool) -> list[tuple[Sequence, GrammarError | None]]:
        """Those that now have their matcher, and those whose grammar failed to build.

        An idle engine waits a little, so that a call's requests start together.
        """

        def outcomes() -> list[tuple[int, str | None]]:
            if idle:
                wait(self._compiling.values(), _IDLE_WAIT_SECONDS)
            futures = enumerate(self._compiling.values())
            return [(index, _problem(future)) for index, future in futures if future.done()]

        sequences = list(self._compiling)
        finished = []
        for index, problem in self._decide(outcomes) if sequences else []:
            sequence = sequences[index]
            if problem is None:
                sequence.matcher = self._compiling[sequence].result()
            finished.append((sequence, None if problem is None else GrammarError(problem)))
        return finished

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, sequence: Sequence, grammar: Grammar) -> Future[Matcher]:
        assert self._compiler is not None
        if sequence.caller not in self._threads:
            self._threads[sequence.caller] = ThreadPoolExecutor(1, "kdtree-grammar")
        params = sequence.params
        return self._threads[sequence.caller].submit(
            Matcher, self._compiler, grammar, params.stop_token_ids, params.min_tokens
        )


def _problem(future: Future[Matcher]) -> str | None:
    error = future.exception()
    return None if error is None else message_of(error)

"""The host's side of constrained decoding: it compiles grammars and computes masks.

All hosts make the same calls to their matchers, and so get the same masks. Process 0 decides what
depends on time: when a grammar is ready, and how many nodes of each tree get a mask.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any

import numpy as np
from jaxtyping import Int32

from kdtree_jax.runner.masked_steps import Masks
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.grammar import Grammar, GrammarError
from kdtree_jax.text.grammar.matcher import Matcher, mask_bytes

# Gives process 0's result of a function, on every host.
Decide = Callable[[Callable[[], list[Any]]], list[Any]]

# The CPU time that a row may spend on masks in a round that it shares, and how much it may save up.
MASK_SECONDS = 0.002
MOST_SAVED_SECONDS = 0.05
_IDLE_WAIT_SECONDS = 0.05
_FAILED = -1


class CompileQueue:
    """Holds sequences until their matchers are compiled. Each caller gets a thread for that, so a
    slow grammar delays neither the engine nor another caller."""

    def __init__(self, compiler: GrammarCompiler | None, decide: Decide) -> None:
        self.pending: dict[Sequence, Future[Matcher]] = {}
        self._compiler = compiler
        self._decide = decide
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def add(self, sequence: Sequence, grammar: Grammar) -> None:
        assert self._compiler is not None
        if sequence.caller not in self._threads:
            self._threads[sequence.caller] = ThreadPoolExecutor(1, "kdtree-grammar")
        params = sequence.params
        self.pending[sequence] = self._threads[sequence.caller].submit(
            Matcher, self._compiler, grammar, params.stop_token_ids, params.min_tokens
        )

    def remove(self, sequence: Sequence) -> None:
        self.pending.pop(sequence).cancel()

    def take_ready(self, *, idle: bool) -> list[Sequence]:
        """Each comes with its matcher. An idle engine waits a little, so they start together."""

        def compiled() -> list[int]:
            if idle:
                wait(self.pending.values(), _IDLE_WAIT_SECONDS)
            return [index for index, future in enumerate(self.pending.values()) if future.done()]

        waiting = list(self.pending)
        ready = [waiting[index] for index in self._decide(compiled)] if waiting else []
        for sequence in ready:
            sequence.matcher = self.pending[sequence].result()
            sequence.mask_seconds = MOST_SAVED_SECONDS
            del self.pending[sequence]
        for caller in self._threads.keys() - {sequence.caller for sequence in self.pending}:
            self._threads.pop(caller).shutdown(wait=False)
        return ready

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)


def catch_up(sequence: Sequence) -> Matcher:
    """Its matcher, after all the output that the host has read."""
    matcher = sequence.matcher
    assert matcher is not None
    matcher.extend(sequence.token_ids[sequence.prompt_length + matcher.length :])
    return matcher


def no_masks(size: int, nodes: int, vocab_size: int) -> Masks:
    barred: Any = np.zeros((size, nodes, mask_bytes(vocab_size) // 4), np.int32)
    reached: Any = np.ones((size, nodes), bool)
    return Masks(barred, reached)


def start_mask(sequence: Sequence, vocab_size: int) -> Int32[Any, "1 1 words"]:
    """The tokens that may not come first, or first after a preemption."""
    masks = no_masks(1, 1, vocab_size)
    try:
        _mask_row(sequence, masks, 0, np.zeros((2, 1), np.int32), lambda _: False)
    except GrammarError as error:
        _fail_row(sequence, masks, 0, error)
    return masks.barred


def tree_masks(
    live: Mapping[int, Sequence], trees: Int32[np.ndarray, "B 2 Q"], vocab_size: int, decide: Decide
) -> Masks:
    """`live` has the batch's sequences by row. The host must have read all their tokens.

    A row that is out of time gets masks for fewer nodes, or sits the round out. Its tokens stay
    the same, and only come later.
    """
    masks: Any = no_masks(len(trees), trees.shape[2], vocab_size)
    masks.reached[[row not in live for row in range(len(trees))]] = False  # it may be rewound
    constrained = {row: sequence for row, sequence in live.items() if sequence.matcher}
    led = False

    def lead() -> list[int]:
        nonlocal led
        led = True
        _share_out_time(list(live.values()))
        return [_mask_in_time(each, masks, row, trees[row]) for row, each in constrained.items()]

    counts = decide(lead)
    if not led:
        for (row, sequence), count in zip(constrained.items(), counts, strict=True):
            masks.reached[row] = False
            if count == _FAILED:
                _fail_row(sequence, masks, row, GrammarError("the grammar failed on process 0"))
            elif count:
                _mask_row(sequence, masks, row, trees[row], count.__gt__)
    return masks


def _share_out_time(sequences: list[Sequence]) -> None:
    """If every row is in debt, time passes until one is not, since nobody else is waiting."""
    richest = max(
        (0 if each.matcher is None else each.mask_seconds for each in sequences), default=0
    )
    grant = MOST_SAVED_SECONDS if len(sequences) == 1 else MASK_SECONDS
    for sequence in sequences:
        saved = sequence.mask_seconds + grant - min(richest, 0)
        sequence.mask_seconds = min(saved, MOST_SAVED_SECONDS)


def _mask_in_time(sequence: Sequence, masks: Any, row: int, tree: np.ndarray) -> int:
    """Returns how many nodes got a mask."""
    masks.reached[row] = False
    if sequence.mask_seconds <= 0:
        return 0
    deadline = time.thread_time() + sequence.mask_seconds
    try:
        return _mask_row(sequence, masks, row, tree, lambda _: time.thread_time() < deadline)
    except GrammarError as error:
        _fail_row(sequence, masks, row, error)
        return _FAILED
    finally:
        sequence.mask_seconds = deadline - time.thread_time()


def _mask_row(
    sequence: Sequence, masks: Any, row: int, tree: np.ndarray, goes_on: Callable[[int], bool]
) -> int:
    """Masks nodes for as long as `goes_on(count)`, and returns their count."""
    matcher = catch_up(sequence)
    with closing(matcher.walk(*tree.tolist())) as nodes:
        for count, (node, allowed) in enumerate(nodes, 1):
            if node == 0:
                sequence.mask_run.see(allowed, matcher.length, free=matcher.free)
            np.invert(allowed.view(np.int32), out=masks.barred[row, node])
            masks.reached[row, node] = True
            if not goes_on(count):
                break
    return count


def _fail_row(sequence: Sequence, masks: Any, row: int, error: GrammarError) -> None:
    """With every token barred, the device ends the row as it does one whose logits are NaN."""
    sequence.grammar_error = error
    masks.barred[row] = ~0
    masks.reached[row, 0] = True

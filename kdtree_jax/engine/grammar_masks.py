"""Computes the grammars' masks for a round's trees, within a limit on each row's CPU time.

All hosts make the same calls to their matchers, and so get the same masks. Process 0 decides how
many nodes of each tree there is time for.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing

import numpy as np
from jaxtyping import Int32

from kdtree_jax.hosts.agreement import Decide
from kdtree_jax.runner.masks import Masks
from kdtree_jax.runner.model_runner import OpenRound
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.grammar import GrammarError

# The CPU time that a row may spend on masks in a round that it shares, and how much it may save up.
_SECONDS_A_ROUND = 0.002
_MOST_SAVED_SECONDS = 0.05
_FAILED = -1  # in place of a count of nodes
_ROOT_ALONE = np.zeros((2, 1), np.int32)

TokensAndParents = Int32[np.ndarray, "2 Q"]


def start_masks(sequence: Sequence, vocab_size: int) -> Masks | None:
    """For its first token, or the first after a preemption."""
    if sequence.matcher is None:
        return None
    sequence.mask_seconds = _MOST_SAVED_SECONDS
    masks = Masks.allow_all(1, 1, vocab_size)
    try:
        _mask_row(sequence, masks, 0, _ROOT_ALONE, lambda _: False)
    except GrammarError as error:
        _fail_row(sequence, masks, 0, error)
    return masks


def tree_masks(
    live: Mapping[int, Sequence], opened: OpenRound, vocab_size: int, decide: Decide
) -> Masks:
    """`live` has the round's sequences by row. The host must have read all their tokens.

    A row that is out of time gets masks for fewer nodes, or sits the round out. Its tokens stay
    the same, and only come later.
    """
    rows, shape = opened.size
    masks = Masks.allow_all(rows, shape.budget + 1, vocab_size)
    trees = [_ROOT_ALONE] * rows if opened.trees is None else np.asarray(opened.trees)
    constrained = {row: sequence for row, sequence in live.items() if sequence.matcher}
    masks.reached[list(constrained)] = False
    led = False

    def lead() -> list[int]:
        nonlocal led
        led = True
        _grant_time(list(live.values()))
        return [_mask_in_time(each, masks, row, trees[row]) for row, each in constrained.items()]

    counts = decide(lead)
    if not led:
        for (row, sequence), count in zip(constrained.items(), counts, strict=True):
            if count == _FAILED:
                _fail_row(sequence, masks, row, GrammarError("the grammar failed on process 0"))
            elif count:
                _mask_row(sequence, masks, row, trees[row], count.__gt__)
    return masks


def _grant_time(sequences: list[Sequence]) -> None:
    """A row that overspent sits rounds out until it has time again. But if every row has
    overspent, waiting would help nobody, so all are forgiven as much as the best one owes."""
    most = max((0 if each.matcher is None else each.mask_seconds for each in sequences), default=0)
    grant = _MOST_SAVED_SECONDS if len(sequences) == 1 else _SECONDS_A_ROUND
    for sequence in sequences:
        saved = sequence.mask_seconds + grant - min(most, 0)
        sequence.mask_seconds = min(saved, _MOST_SAVED_SECONDS)


def _mask_in_time(sequence: Sequence, masks: Masks, row: int, tree: TokensAndParents) -> int:
    """Returns how many nodes got a mask."""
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
    sequence: Sequence,
    masks: Masks,
    row: int,
    tree: TokensAndParents,
    goes_on: Callable[[int], bool],
) -> int:
    """Masks nodes for as long as `goes_on(count)`, and returns their count."""
    matcher = sequence.matcher
    assert matcher is not None
    matcher.extend(sequence.token_ids[sequence.prompt_length + matcher.length :])
    with closing(matcher.walk(*tree.tolist())) as nodes:
        for count, (node, allowed) in enumerate(nodes, 1):
            np.invert(allowed.view(np.int32), out=masks.barred[row, node])
            masks.reached[row, node] = True
            if not goes_on(count):
                break
    return count


def _fail_row(sequence: Sequence, masks: Masks, row: int, error: GrammarError) -> None:
    """With every token barred, the device ends the row as it does one whose logits are NaN."""
    sequence.grammar_error = error
    masks.barred[row] = ~0
    masks.reached[row, 0] = True

"""Guesses that each row's mask will stay as it is, and checks the guess afterwards.

A masked round is three dispatches, and with a small batch the device may have to wait for them.
But a mask is the same all through free text or a long string. Under held masks, a step runs several
rounds without the host. A token that was chosen under its right mask is the right token.
"""

import time
from collections.abc import Iterable, Mapping

import numpy as np

from kdtree_jax.decode.state import Status
from kdtree_jax.engine.grammars import MASK_SECONDS, MOST_SAVED_SECONDS, catch_up
from kdtree_jax.engine.mask_run import MaskRun
from kdtree_jax.runner.report import RowReport
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.grammar import GrammarError
from kdtree_jax.text.grammar.matcher import Mask


def may_hold(sequences: Iterable[Sequence]) -> bool:
    """A check cannot be cut short, so a row must also have cheap masks, which leave it savings."""
    return all(
        each.mask_run.steady and each.mask_seconds > MOST_SAVED_SECONDS / 2
        for each in sequences
        if each.matcher is not None
    )


def masks_to_hold(sequences: list[Sequence]) -> dict[int, Mask]:
    """By row."""
    masks = (each.mask_run.mask for each in sequences)
    return {row: mask for row, mask in enumerate(masks) if mask is not None}


def cut_at_misses(
    live: Mapping[int, Sequence], rows: list[RowReport], held: Mapping[int, Mask]
) -> list[Sequence]:
    """Cuts each of `rows` where its mask changed, and returns the sequences to rewind there.

    The host must have read all earlier tokens.
    """
    missed = []
    for index in sorted(held.keys() & live.keys()):
        sequence = live[index]
        row = rows[index]
        started = time.thread_time()
        right = _count_right_masks(sequence, row.tokens, held[index])
        earned = MASK_SECONDS * len(row.counts) - (time.thread_time() - started)
        sequence.mask_seconds = min(sequence.mask_seconds + earned, MOST_SAVED_SECONDS)
        has_ended = row.status in (Status.STOP, Status.LENGTH)
        if right < len(row.tokens) + (not has_ended):  # the next token's mask is in use already
            rows[index] = row.cut(right)
            missed.append(sequence)
    return missed


def _count_right_masks(sequence: Sequence, token_ids: list[int], held: Mask) -> int:
    """Of the masks before each token, and the one after the last."""
    run = sequence.mask_run
    right = 0
    try:
        matcher = catch_up(sequence)
        while right <= len(token_ids):
            held_tokens = run.tokens
            mask = matcher.next_mask()
            run.see(mask, matcher.length, free=matcher.free)
            if not np.array_equal(mask, held):
                run.learn_from_a_miss(held_tokens)
                break
            matcher.extend(token_ids[right : right + 1])
            right += 1
    except GrammarError:  # a masked round will meet it again, and report it
        sequence.mask_run = MaskRun()
    return right

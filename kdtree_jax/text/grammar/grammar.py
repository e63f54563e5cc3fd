"""What an output must match, as plain data that can travel to other hosts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

Mask = UInt8[np.ndarray, "bytes"]  # token i is allowed if bit i % 8 of byte i // 8 is set


class ThoughtLimit(NamedTuple):
    length: int  # of the output. If it is still thinking then, only the closer may come next
    closer: int
    opener: int | None  # opens the thought if it comes first. None: the prompt has opened it
    enders: Sequence[int]  # the closer, and any other token that ends a thought


class Grammar(NamedTuple):
    """A Lark grammar with holes. A hole is a free span, such as a thought, which Lark never sees.

    In a free span any token may come, except that a steering token or a stop token must fit the
    Lark grammar. Such a token ends the span.

    A sealed thought comes before all that. Nothing steers in it, and only its closer ends it.
    """

    lark: str
    starts_free: bool = False
    free_after: Sequence[int] = ()  # tokens that open a free span
    steering: Sequence[int] = ()
    counts_characters: bool = False  # whether it has strings for `counted_strings.py`
    seal_opener: int | None = None  # opens the sealed thought if it comes first. None: it is open
    seal_closer: int | None = None  # None: there is no sealed thought
    thought_limit: ThoughtLimit | None = None  # on other hosts it is a list


ANYTHING = Grammar('start: ""', starts_free=True)


class GrammarError(RuntimeError):
    """A grammar failed in the middle of an output, as when it outgrew its limits."""


def mask_bytes(vocab_size: int) -> int:
    """Whole 32-bit words, with room for the compiler's end token."""
    return (vocab_size // 32 + 1) * 4

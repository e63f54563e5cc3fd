"""What an output must match, as plain data that can travel to other hosts."""

from collections.abc import Sequence
from typing import NamedTuple


class Grammar(NamedTuple):
    """A Lark grammar with holes. A hole is a free span, such as a thought, which Lark never sees.

    In a free span any token may come, except that a steering token or a stop token must fit the
    Lark grammar. Such a token ends the span.
    """

    lark: str
    starts_free: bool = False
    free_after: Sequence[int] = ()  # tokens that open a free span
    steering: Sequence[int] = ()


class GrammarError(RuntimeError):
    """A grammar failed in the middle of an output, as when it outgrew llguidance's limits."""

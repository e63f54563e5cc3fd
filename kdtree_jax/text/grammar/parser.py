"""llguidance's matcher, made safe for walks that go back and forth in a tree."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.grammar import GrammarError
from kdtree_jax.text.grammar.limits import OUTPUT_FUEL

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MASKS_BETWEEN_CHECKS = 8
_MOST_FUEL_A_SECOND = 5e8  # over ten times what a CPU does


class Parser:
    """Every method may raise `GrammarError`."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._token_ids: list[int] = []
        # The last mask was for our first `_shared` tokens and then those of `_undone`, backwards.
        self._last_mask = b""
        self._shared = 0
        self._undone: list[int] = []
        self._masks = 0
        self._fuel_bound = float(OUTPUT_FUEL)  # the most that can have been spent

    def consume(self, token_ids: Sequence[int]) -> None:
        """A forbidden token ruins the parser for good."""
        start = time.perf_counter()
        self._matcher.consume_tokens(list(token_ids))
        self._check(start)
        for token_id in token_ids:
            if self._shared == len(self._token_ids) and self._undone[-1:] == [token_id]:
                self._undone.pop()
                self._shared += 1
            self._token_ids.append(token_id)

    def roll_back(self, count: int) -> None:
        self._matcher.rollback(count)
        length = len(self._token_ids) - count
        self._undone += reversed(self._token_ids[length : self._shared])
        self._shared = min(self._shared, length)
        del self._token_ids[length:]

    def count_allowed(self, token_ids: list[int]) -> int:
        """How many of these could come next, in turn."""
        return self._matcher.validate_tokens(token_ids)

    def mask(self) -> bytes:
        start = time.perf_counter()
        mask = self._matcher.compute_bitmask()
        branch = self._token_ids[self._shared :]
        # llguidance reuses its last mask if the lexer's state and the count of lexemes are the
        # same, even on another branch. A mask at the fork replaces that one.
        if self._undone and branch and mask == self._last_mask:
            self._matcher.rollback(len(branch))
            self._matcher.compute_bitmask()
            self._matcher.consume_tokens(branch)
            mask = self._matcher.compute_bitmask()
        self._check(start)
        self._last_mask, self._shared, self._undone = mask, len(self._token_ids), []
        self._masks += 1
        if self._masks % _MASKS_BETWEEN_CHECKS == 0:
            self._check_fuel()
        return mask

    def _check(self, start: float) -> None:
        self._fuel_bound += (time.perf_counter() - start) * _MOST_FUEL_A_SECOND
        if self._matcher.is_error():
            problem = library.brief(self._matcher.get_error())[:300]
            raise GrammarError(f"the grammar failed: {problem}")

    def _check_fuel(self) -> None:
        """The clock only spares readings that cannot fail, so all hosts fail at the same mask."""
        if self._fuel_bound > OUTPUT_FUEL:
            self._fuel_bound = library.fuel_spent(self._matcher)
            if self._fuel_bound > OUTPUT_FUEL:
                self._matcher.consume_token(library.NO_TOKEN)  # so that it builds no more
                raise GrammarError("the grammar failed: its regexes outgrew their limit on memory")

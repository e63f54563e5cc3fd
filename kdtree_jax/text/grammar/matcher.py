"""Follows one output through its grammar, and masks each node of a draft tree by its own path."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.grammar import Grammar, Mask, ThoughtLimit, mask_bytes


class _Place(NamedTuple):
    """Where a path has led."""

    length: int  # of the output
    consumed: int  # the tokens that llguidance has seen
    free: bool  # in a free span
    ended: bool = False  # past a stop token, as with ignore_eos, where anything goes
    sealed: bool = False  # in a sealed thought
    thinking: bool = False  # in a thought that has a limit


class Matcher:
    """A stop token may come only where the output is whole.

    The grammar comes first: where it leaves no other token, a stop token is allowed even before
    `min_tokens`. Every method may raise `GrammarError`.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        grammar: Grammar,
        stop_token_ids: Sequence[int] = (),
        min_tokens: int = 0,
    ) -> None:
        """`stop_token_ids` are the request's own, besides the model's."""
        self._parser = compiler.parser(grammar.lark)
        self._strings = (
            compiler.counted_strings(grammar.lark) if grammar.counts_characters else None
        )
        self._grammar = grammar
        self._end_id = compiler.end_id
        self._size = mask_bytes(compiler.vocab_size)
        self._min_tokens = min_tokens
        self._free_after = set(grammar.free_after)
        self._stops = {*compiler.stop_token_ids, *stop_token_ids}
        self._steering = {*grammar.steering, *self._stops}
        self._stop_mask = self._mask_of(self._stops)
        self._free_mask = ~self._mask_of({*self._steering, self._end_id})
        self._other_mask = ~self._mask_of({*self._stops, self._end_id})
        sealed = grammar.seal_closer is not None and grammar.seal_opener is None
        self._limit = limit = grammar.thought_limit and ThoughtLimit(*grammar.thought_limit)
        thinking = limit is not None and limit.opener is None
        self._place = _Place(0, 0, grammar.starts_free, sealed=sealed, thinking=thinking)
        # At these lengths of the output a mask changes, though the grammar stands still.
        self._turning_points = {min_tokens, limit.length} if limit else {min_tokens}

    @property
    def length(self) -> int:
        """Of the output so far."""
        return self._place.length

    @property
    def free(self) -> bool:
        """Whether the output is in a span that the grammar leaves free."""
        return self._place.free

    def extend(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._place = self._after(self._place, token_id)

    def next_mask(self) -> Mask:
        return self._mask(self._place)

    def walk(self, token_ids: Sequence[int], parents: Sequence[int]) -> Generator[tuple[int, Mask]]:
        """Yields the nodes that the grammar allows, depth first, each with the mask of what may
        follow it. Node 0 is the output's last token. Closing the iterator ends the walk early."""
        children: list[list[int]] = [[] for _ in token_ids]
        for node in range(1, len(token_ids)):
            children[parents[node]].append(node)
        root = place = self._place
        mask = self._mask(root)
        try:
            yield 0, mask
            waiting = [(child, root, mask) for child in reversed(children[0])]
            while waiting:
                node, parent, mask = waiting.pop()
                # Consuming a forbidden token would ruin the parser for good.
                if not allows(mask, token_ids[node]):
                    continue
                self._roll_back(place.consumed - parent.consumed)
                place = self._after(parent, token_ids[node])
                if place[1:] != parent[1:] or place.length in self._turning_points:
                    mask = self._mask(place)
                yield node, mask
                waiting += [(child, place, mask) for child in reversed(children[node])]
        finally:
            self._roll_back(place.consumed - root.consumed)

    def _after(self, place: _Place, token_id: int) -> _Place:
        after = self._in_the_grammar_after(place, token_id)
        if (limit := self._limit) is None:
            return after
        opens = place.length == 0 and token_id == limit.opener
        return after._replace(thinking=(place.thinking or opens) and token_id not in limit.enders)

    def _in_the_grammar_after(self, place: _Place, token_id: int) -> _Place:
        length = place.length + 1
        if place.ended or token_id in self._stops:
            return _Place(length, place.consumed, place.free, ended=True)
        if place.sealed or (place.length == 0 and token_id == self._grammar.seal_opener):
            sealed = token_id != self._grammar.seal_closer
            return _Place(length, place.consumed, place.free, sealed=sealed)
        if place.free and token_id not in self._steering:
            return _Place(length, place.consumed, free=True)
        self._parser.consume([token_id])
        if self._strings:
            self._strings.consume(token_id)
        return _Place(length, place.consumed + 1, token_id in self._free_after)

    def _roll_back(self, count: int) -> None:
        if count:
            self._parser.roll_back(count)
            if self._strings:
                self._strings.roll_back(count)

    def _mask(self, place: _Place) -> Mask:
        """The parser must be at `place`."""
        mask = self._grammar_mask(place)
        limit = self._limit
        if limit is None or not place.thinking or place.length < limit.length:
            return mask
        # A schema on a prompt that is no chat covers the whole output, and leaves no thought.
        return self._mask_of({limit.closer}) if allows(mask, limit.closer) else mask

    def _grammar_mask(self, place: _Place) -> Mask:
        if place.ended:
            mask = self._other_mask
            return mask if place.length < self._min_tokens else mask | self._stop_mask
        if place.sealed:
            return self._other_mask
        allowed = self._strings.mask() if self._strings else None
        if allowed is None:
            allowed = np.frombuffer(self._parser.mask(), np.uint8)
        mask = allowed & self._other_mask
        if place.free:
            mask |= self._free_mask
        if allows(allowed, self._end_id):
            if place.length >= self._min_tokens or not mask.any():
                mask |= self._stop_mask
        elif not mask.any():  # the request stops at the only tokens that can come
            return allowed
        return mask

    def _mask_of(self, token_ids: set[int]) -> Mask:
        bits = np.zeros(8 * self._size, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little")


def allows(mask: Mask, token_id: int) -> bool:
    return 0 <= token_id < 8 * len(mask) and bool(mask[token_id >> 3] >> (token_id & 7) & 1)

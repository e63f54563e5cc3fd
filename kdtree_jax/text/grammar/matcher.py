"""Follows one output through its grammar, and masks each node of a draft tree by its own path."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from kdtree_jax.text.grammar.compiler import GrammarCompiler, brief
from kdtree_jax.text.grammar.grammar import Grammar, GrammarError

Mask = UInt8[np.ndarray, "bytes"]  # token i is allowed if bit i % 8 of byte i // 8 is set


def mask_bytes(vocab_size: int) -> int:
    """Whole 32-bit words, with room for the compiler's end token."""
    return (vocab_size // 32 + 1) * 4


class _Place(NamedTuple):
    """Where a path has led."""

    length: int  # of the output
    consumed: int  # the tokens that llguidance has seen
    free: bool  # in a free span
    ended: bool  # past a stop token, as with ignore_eos, where anything goes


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
        self._parser = compiler.compile(grammar.lark)
        self._end_id = compiler.end_id
        self._size = mask_bytes(compiler.vocab_size)
        self._min_tokens = min_tokens
        self._free_after = set(grammar.free_after)
        self._stops = {*compiler.stop_token_ids, *stop_token_ids}
        self._steering = {*grammar.steering, *self._stops}
        self._stop_mask = self._mask_of(self._stops)
        self._free_mask = ~self._mask_of({*self._steering, self._end_id})
        self._other_mask = ~self._mask_of({*self._stops, self._end_id})
        self._place = _Place(0, 0, grammar.starts_free, ended=False)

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
                self._parser.rollback(place.consumed - parent.consumed)
                place = self._after(parent, token_ids[node])
                if place[1:] != parent[1:] or place.length == self._min_tokens:
                    mask = self._mask(place)
                yield node, mask
                waiting += [(child, place, mask) for child in reversed(children[node])]
        finally:
            self._parser.rollback(place.consumed - root.consumed)

    def _after(self, place: _Place, token_id: int) -> _Place:
        length = place.length + 1
        if place.ended or token_id in self._stops:
            return _Place(length, place.consumed, place.free, ended=True)
        if place.free and token_id not in self._steering:
            return _Place(length, place.consumed, free=True, ended=False)
        self._parser.consume_token(token_id)
        self._check()
        return _Place(length, place.consumed + 1, token_id in self._free_after, ended=False)

    def _mask(self, place: _Place) -> Mask:
        """The parser must be at `place`."""
        if place.ended:
            mask = self._other_mask
            return mask if place.length < self._min_tokens else mask | self._stop_mask
        allowed = np.frombuffer(self._parser.compute_bitmask(), np.uint8)
        self._check()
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

    def _check(self) -> None:
        if self._parser.is_error():
            raise GrammarError(f"the grammar failed: {brief(self._parser.get_error())[:300]}")


def allows(mask: Mask, token_id: int) -> bool:
    return 0 <= token_id < 8 * len(mask) and bool(mask[token_id >> 3] >> (token_id & 7) & 1)

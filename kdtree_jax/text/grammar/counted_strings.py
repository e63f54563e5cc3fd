"""Fast masks inside strings with a `maxLength`.

Near such a string's end, llguidance walks most of the vocabulary to find the tokens that still fit.
But nearly all tokens are *plain*: whole characters with no quote, backslash or control character.
One of those fits exactly if it is no longer than the room that is left, which a table answers.

So a second parser follows the output, with a vocabulary of only the other tokens. In its copy of
the grammar, such strings also take two control characters, which JSON forbids. Offering it those
shows whether the output is in such a string, and how much room there is.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.grammar import GrammarError, Mask, mask_bytes
from kdtree_jax.text.grammar.parser import Parser
from kdtree_jax.text.grammar.vocabulary import make_vocabulary

_FILLER, _CLOSER = 0, 1  # the two control characters
_WITH_PROBES = rf"""COUNTED_CHAR: CHAR | /\x{_FILLER:02x}/
COUNTED_END: QUOTE | /\x{_CLOSER:02x}/
"""
# Python's decoder turns each byte of an unfinished character into one of these surrogates.
_NOT_PLAIN = re.compile('["\\\\\x00-\x1f\udc80-\udcff]')
_NEVER_FROM_A_STRING = re.compile(rb'[^"]*[\x00-\x1f]|.*[\x00\x01]', re.DOTALL)


class StringTables:
    """What all outputs of one model share."""

    def __init__(self, tokens: Sequence[bytes | None]) -> None:
        """None is a special token, and the last one is the end."""
        self.tokens = tokens
        self.size = mask_bytes(len(tokens) - 1)
        self.first_byte_id = 8 * self.size  # each byte gets a token, past the end of a mask
        texts = ((token or b"\0").decode(errors="surrogateescape") for token in tokens)
        lengths = [0 if _NOT_PLAIN.search(text) else len(text) for text in texts]
        padding = self.first_byte_id - len(tokens)
        self.longest = max(*lengths, 1)
        self._lengths = np.array(lengths + [0] * padding)
        others = [
            b"" if token and (length or _NEVER_FROM_A_STRING.match(token)) else token
            for token, length in zip(tokens, lengths, strict=True)
        ]
        others += [b""] * padding + [bytes([byte]) for byte in range(256)]
        self.vocabulary = make_vocabulary(others, end_id=len(tokens) - 1, slices=[])
        self.plain_tokens = cache(self._plain_tokens)

    def _plain_tokens(self, room: int) -> Mask:
        return np.packbits((self._lengths > 0) & (self._lengths <= room), bitorder="little")


class CountedStrings:
    """It only saves time, so after a failure it has no more masks, and raises nothing."""

    def __init__(self, tables: StringTables, lark: str) -> None:
        self._tables = tables
        self._parser = Parser(library.matcher(tables.vocabulary, lark, _WITH_PROBES))
        self._fillers = [tables.first_byte_id + _FILLER] * tables.longest
        self._closer = [tables.first_byte_id + _CLOSER]
        self._lengths: list[int] = []  # of each token of the output, in this parser's tokens

    def consume(self, token_id: int) -> None:
        text = self._tables.tokens[token_id]
        ids = [token_id] if text is None else [self._tables.first_byte_id + byte for byte in text]
        with suppress(GrammarError):
            self._parser.consume(ids)
        self._lengths.append(len(ids))

    def roll_back(self, count: int) -> None:
        self._parser.roll_back(sum(self._lengths.pop() for _ in range(count)))

    def mask(self) -> Mask | None:
        """None, unless the output is between two characters of a counted string."""
        room = self._parser.count_allowed(self._fillers)
        if not room and not self._parser.count_allowed(self._closer):
            return None
        try:
            others = np.frombuffer(self._parser.mask(), np.uint8, self._tables.size)
        except GrammarError:
            return None
        return others | self._tables.plain_tokens(room)

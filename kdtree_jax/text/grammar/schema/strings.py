"""Writes JSON strings, and asks llguidance what they match."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import TYPE_CHECKING

from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.schema.characters import only, spellings
from kdtree_jax.text.grammar.schema.lark import EMPTY, Lark, either, repeated
from kdtree_jax.text.grammar.schema.patterns import pattern_terminal
from kdtree_jax.text.grammar.schema.shapes import Text

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CHUNK = 64  # characters
_LONGEST_FLAT_LIST = 8
_DEEPEST_TRIE = 8


class TooComplexError(ValueError):
    """Patterns take more work than they are allowed."""


def text_terminal(lark: Lark, text: Text) -> str:
    def quoted(pattern: str) -> str:
        return lark.terminal(f"QUOTE {pattern_terminal(lark, pattern)} QUOTE")

    parts = [quoted(pattern) for pattern in text.patterns]
    if text.min_length or text.max_length is not None:
        parts.append(f"QUOTE {repeated('CHAR', text.min_length, text.max_length)} QUOTE")
    barred = [quoted(pattern) for pattern in text.barred_patterns]
    if text.barred_texts:
        barred.append(fixed_texts(lark, text.barred_texts, every_escape=True))
    parts = parts or ["STRING"]
    if barred:
        parts.append(f"~({either(barred)})")
    return lark.terminal(" & ".join(parts))


def counted_string(lark: Lark, low: int, high: int) -> str:
    """A rule for a string of limited length, whose masks `counted_strings.py` can compute.

    The parser counts whole chunks, since the lexer would need new states for each character.
    No other string may be possible at the same place: the lexer would prefer it to a chunk.
    """
    chunk = lark.terminal(repeated("COUNTED_CHAR", _CHUNK, _CHUNK))

    def option(fewest_chunks: int, most_chunks: int, shortest: int, longest: int) -> str:
        end = lark.terminal(f"{repeated('COUNTED_CHAR', shortest, longest)} COUNTED_END")
        return f"QUOTE {repeated(chunk, fewest_chunks, most_chunks)} {end}"

    first, shortest = divmod(low, _CHUNK)
    last, longest = divmod(high, _CHUNK)
    if first == last:
        return lark.rule(option(first, last, shortest, longest))
    options = [option(first, first, shortest, _CHUNK - 1), option(last, last, 0, longest)]
    if first + 1 < last:
        options.append(option(first + 1, last - 1, 0, _CHUNK - 1))
    return lark.rule(either(options))


def fixed_texts(lark: Lark, texts: Sequence[str], *, every_escape: bool = False) -> str:
    r"""A terminal for any of these strings.

    ASCII letters, digits and `_` come only as themselves, unless `every_escape`. No writer of JSON
    escapes them, but a model that is forced to write a name may find `\` likelier than its letter.
    """

    def spell(text: str) -> str:
        symbols = []
        for plain, run in groupby(text, lambda each: not every_escape and _is_word(each)):
            if plain:
                symbols.append(f'"{"".join(run)}"')
            else:
                symbols += (lark.terminal(_spellings_of(each)) for each in run)
        return " ".join(symbols) or EMPTY

    def trie(texts: list[str], depth: int) -> str:
        """Shared beginnings keep the lexer's work for a byte small, even in a long list."""
        if len(texts) <= _LONGEST_FLAT_LIST or depth == _DEEPEST_TRIE:
            return either(map(spell, texts))
        prefix = commonprefix(texts)  # noqa: RUF071 (they are no paths)
        groups = groupby((text[len(prefix) :] for text in texts), lambda rest: rest[:1])
        return f"{spell(prefix)} ({either(trie(list(group), depth + 1) for _, group in groups)})"

    return lark.terminal(f"QUOTE ({trie(sorted(set(texts)), 0)}) QUOTE")


def is_possible(text: Text) -> bool:
    """Whether any string fits. Raises `TooComplexError` if that is too hard to tell."""
    if text.max_length is not None and text.min_length > text.max_length:
        return False
    return text == Text(text.min_length, text.max_length) or _goes_through(text, '"')


def fits(text: Text, string: str) -> bool:
    """Raises `TooComplexError` if that is too hard to tell."""
    if len(string) < text.min_length or (
        text.max_length is not None and len(string) > text.max_length
    ):
        return False
    return text == Text(text.min_length, text.max_length) or _goes_through(text, json.dumps(string))


def _goes_through(text: Text, written: str) -> bool:
    matcher = _matcher(text)
    matcher.compute_bitmask()  # renews llguidance's allowance of work
    count = matcher.validate_tokens(list(written.encode()))
    if matcher.is_error():
        raise TooComplexError("it is too complex")
    return count == len(written)


@lru_cache(maxsize=16)
def _matcher(text: Text) -> "LLMatcher":
    lark = Lark()
    # llguidance takes a grammar that matches nothing for an error.
    lark.define("start", f'"-" | {text_terminal(lark, text)}')
    return library.byte_matcher(lark.text())


@lru_cache(maxsize=4096)
def _spellings_of(character: str) -> str:
    return spellings(only(character))


def _is_word(character: str) -> bool:
    return character.isascii() and (character.isalnum() or character == "_")

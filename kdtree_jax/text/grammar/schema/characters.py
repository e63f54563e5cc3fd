"""Sets of characters, and all the ways in which a JSON string can spell them."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

from kdtree_jax.text.grammar.schema.digits import fixed_width
from kdtree_jax.text.grammar.schema.lark import NOTHING

# Sorted, disjoint ranges of code points. Each includes its end.
Characters = tuple[tuple[int, int], ...]

ALL: Characters = ((0, sys.maxunicode),)
_UNESCAPED: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, sys.maxunicode))
_ONE_ESCAPE: Characters = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_ESCAPES: Characters = ((0x10000, sys.maxunicode),)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def only(text: str) -> Characters:
    return union((ord(each), ord(each)) for each in text)


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(characters: Characters) -> Characters:
    starts = [0, *(high + 1 for _, high in characters)]
    ends = [*(low - 1 for low, _ in characters), sys.maxunicode]
    return tuple((start, end) for start, end in zip(starts, ends, strict=True) if start <= end)


def in_any_case(characters: Characters) -> Characters:
    others = (other for code, other in _case_pairs() if _holds(characters, code))
    return union([*characters, *((other, other) for other in others)])


@lru_cache(maxsize=256)
def named(name: str) -> Characters:
    r"""A class such as `\p{Greek}` or `[:alpha:]`. Raises `ValueError` for an unknown one."""
    import regex

    try:
        runs = regex.finditer(f"{'(?a)' if name.startswith('[') else ''}[{name}]+", _every_one())
    except regex.error:
        raise ValueError(f"the class {name} is unknown") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


@lru_cache(maxsize=4096)
def spellings(characters: Characters) -> str:
    """A terminal's body for one character of the set, as itself or in any escape."""
    if characters == ALL:
        return "CHAR"
    options = []
    if unescaped := _common(characters, _UNESCAPED):
        options.append("[" + "".join(rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in unescaped) + "]")
    for character, letter in _SHORT_ESCAPES.items():
        if _holds(characters, ord(character)):
            options.append(rf"\\\x{ord(letter):x}")
    options += [_escape(low, high) for low, high in _common(characters, _ONE_ESCAPE)]
    for low, high in _common(characters, _TWO_ESCAPES):
        options += _surrogate_pairs(low, high)
    return f"/{'|'.join(options)}/" if options else NOTHING


def _surrogate_pairs(low: int, high: int) -> Iterator[str]:
    first_block, start = divmod(low - 0x10000, 0x400)
    last_block, end = divmod(high - 0x10000, 0x400)

    def pairs(first: int, last: int, start: int = 0, end: int = 0x3FF) -> str:
        return _escape(0xD800 + first, 0xD800 + last) + _escape(0xDC00 + start, 0xDC00 + end)

    if first_block == last_block:
        yield pairs(first_block, first_block, start, end)
        return
    yield pairs(first_block, first_block, start=start)
    yield pairs(last_block, last_block, end=end)
    if first_block + 1 < last_block:
        yield pairs(first_block + 1, last_block - 1)


def _escape(low: int, high: int) -> str:
    return rf"\\u(?i:{fixed_width(f'{low:04x}', f'{high:04x}', base=16)})"


def _common(first: Characters, second: Characters) -> Characters:
    return complement(union([*complement(first), *complement(second)]))


def _holds(characters: Characters, code: int) -> bool:
    return any(low <= code <= high for low, high in characters)


@cache
def _every_one() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """Each letter with its other case. Unicode has none past its first two planes."""
    swapped = ((code, chr(code).swapcase()) for code in range(0x20000))
    return [(code, ord(other)) for code, other in swapped if len(other) == 1 and ord(other) != code]

"""Parses a schema's `pattern`: ECMAScript's syntax, and the usual extras of Python's and Rust's."""

import re
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from kdtree_jax.text.grammar.schema import characters
from kdtree_jax.text.grammar.schema.characters import Characters, complement, only, union

MAX_REPEATS = 10**9


class Anchor(Enum):
    START = "^"
    END = "$"


class OneOf(NamedTuple):
    characters: Characters


class Group(NamedTuple):
    options: tuple[tuple["Item", ...], ...]


class Repeat(NamedTuple):
    item: "Item"
    low: int
    high: int | None


class LookAhead(NamedTuple):
    group: Group
    negative: bool


Item = Anchor | OneOf | Group | Repeat | LookAhead

_DIGITS = only("0123456789")
_CLASSES = {
    "d": _DIGITS,
    "w": union([*_DIGITS, *only("_"), (ord("a"), ord("z")), (ord("A"), ord("Z"))]),
    "s": union([*only(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (8192, 8202)]),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@lru_cache(maxsize=1024)
def parse(pattern: str) -> Group:
    """Raises `ValueError` with the cause."""
    parser = _Parser(pattern)
    group = parser.group()
    if parser.take(r"\)"):
        raise ValueError("it has an unopened group")
    return group


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._flags = ""

    def take(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax, re.DOTALL).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def group(self) -> Group:
        options: list[list[Item]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif flags := self.take(r"\(\?([isu]+)\)"):
                self._flags += flags[1]
            else:
                options[-1].append(self._repeated(self._item()))
        return Group(tuple(map(tuple, options)))

    def _repeated(self, item: Item) -> Item:
        """A lazy quantifier matches the same strings as a greedy one."""
        if sign := self.take(r"([*+?])\??"):
            return Repeat(item, *_QUANTIFIERS[sign[1]])
        if not (counts := self.take(r"\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\}\??")):
            return item
        low = int(counts[1] or 0)
        high = int(counts[3]) if counts[3] else None if counts[2] else low
        if low > MAX_REPEATS or (high is not None and low > high):
            raise ValueError(f"the count {counts[0]} cannot be met")
        return Repeat(item, low, None if high is None or high > MAX_REPEATS else high)

    def _item(self) -> Item:
        if self.take(r"\^|\\A"):
            return Anchor.START
        if self.take(r"\$|\\[zZ]"):
            return Anchor.END
        if self.take(r"\("):
            return self._in_parentheses()
        if self.take(r"\."):
            return OneOf(characters.ALL if "s" in self._flags else complement(only("\n")))
        if sign := self.take("[*+?]"):
            raise ValueError(f"its {sign[0]} has nothing to repeat")
        if opening := self.take(r"\[(\^?)"):
            members = self._cased(self._class())
            return OneOf(complement(members) if opening[1] else members)
        return OneOf(self._cased(self._character()))

    def _in_parentheses(self) -> Item:
        outer_flags = self._flags
        ahead = self.take(r"\?([=!])")
        if not ahead and (kind := self.take(r"\?(?:([isu]*):|P?<\w+>)")):
            self._flags += kind[1] or ""
        elif not ahead and (unknown := self.take(r"\?.{0,2}")):
            raise ValueError(f"({unknown[0]} is not supported")
        group = self.group()
        if not self.take(r"\)"):
            raise ValueError("it has an unclosed group")
        self._flags = outer_flags
        return LookAhead(group, negative=ahead[1] == "!") if ahead else group

    def _class(self) -> Characters:
        ranges: list[tuple[int, int]] = []
        while not self.take(r"\]"):
            first = self._class_member()
            if not (_is_single(first) and self.take(r"-(?!\])")):
                ranges += first
            elif not _is_single(last := self._class_member()):
                ranges += *first, *only("-"), *last
            elif first > last:
                raise ValueError("it has a range that runs backwards")
            else:
                ranges.append((first[0][0], last[0][0]))
        return union(ranges)

    def _class_member(self) -> Characters:
        if posix := self.take(r"\[:\^?[a-z]+:\]"):
            return characters.named(posix[0])
        return only("\b") if self.take(r"\\b") else self._character()

    def _character(self) -> Characters:
        if plain := self.take(r"([^\\])|\\([^0-9A-Za-z])"):
            return only(plain[1] or plain[2])
        if short := self.take(r"\\([dwsDWS])"):
            members = _CLASSES[short[1].lower()]
            return members if short[1].islower() else complement(members)
        if unicode_class := self.take(r"\\[pP](\{[\w =^-]+\}|[A-Z])"):
            return characters.named(unicode_class[0])
        if control := self.take(r"\\([nrtfva]|0(?![0-9]))"):
            return only(_CONTROLS[control[1]])
        if pair := self.take(r"\\u(?i:(d[89ab][0-9a-f]{2}))\\u(?i:(d[c-f][0-9a-f]{2}))"):
            return only(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self.take(
            r"\\(?:[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00[0-9a-fA-F]{6}))"
        ):
            return only(chr(int(code[1] or code[2] or code[3] or code[4], 16)))
        if escape := self.take(r"\\."):
            raise ValueError(f"{escape[0]} is not supported")
        raise ValueError("it ends in the middle of a class or an escape")

    def _cased(self, members: Characters) -> Characters:
        return characters.in_any_case(members) if "i" in self._flags else members


def _is_single(members: Characters) -> bool:
    return len(members) == 1 and members[0][0] == members[0][1]

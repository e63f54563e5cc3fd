"""Writes a `pattern` as a terminal for what stands between a JSON string's quotes."""

from kdtree_jax.text.grammar.schema.characters import spellings
from kdtree_jax.text.grammar.schema.lark import EMPTY, Lark, either, repeated
from kdtree_jax.text.grammar.schema.pattern_syntax import (
    Anchor,
    Group,
    Item,
    LookAhead,
    OneOf,
    Repeat,
    parse,
)

Items = tuple[Item, ...]


def pattern_terminal(lark: Lark, pattern: str) -> str:
    """A pattern may match anywhere in the string. Raises `ValueError` with the cause."""
    return _to_the_end(lark, (parse(pattern),), at_start=True, may_skip=True)


def _to_the_end(lark: Lark, items: Items, *, at_start: bool, may_skip: bool = False) -> str:
    """The rest of a string in which `items` match next, or with `may_skip` at any later place."""
    for index, item in enumerate(items):
        # An anchor or a look-ahead concerns the whole string, so it cannot stay in a group.
        if isinstance(item, Group) and _looks_around(item):
            spliced = (items[:index] + option + items[index + 1 :] for option in item.options)
            options = (_to_the_end(lark, x, at_start=at_start, may_skip=may_skip) for x in spliced)
            return lark.terminal(either(options))
    if at_start and items[:1] == (Anchor.START,):
        return _to_the_end(lark, items[1:], at_start=True)
    if may_skip:
        return lark.terminal(f"CHAR* {_to_the_end(lark, items, at_start=False)}")
    for index, item in enumerate(items):
        if isinstance(item, LookAhead):
            at_start &= index == 0
            rest = _to_the_end(lark, items[index + 1 :], at_start=at_start)
            ahead = _to_the_end(lark, (item.group,), at_start=at_start)
            both = lark.terminal(f"{rest} & {'~' if item.negative else ''}{ahead}")
            return lark.terminal(f"{_sequence(lark, items[:index])} {both}")
    if items[-2:] == (Anchor.END, Anchor.END):
        return _to_the_end(lark, items[:-1], at_start=False)
    if items[-1:] == (Anchor.END,):
        return lark.terminal(_sequence(lark, items[:-1]))
    return lark.terminal(f"{_sequence(lark, items)} CHAR*")


def _sequence(lark: Lark, items: Items) -> str:
    return " ".join(_item(lark, item) for item in items) or EMPTY


def _item(lark: Lark, item: Item) -> str:
    match item:
        case OneOf():
            return lark.terminal(spellings(item.characters))
        case Group():
            return lark.terminal(either(_sequence(lark, option) for option in item.options))
        case Repeat():
            return lark.terminal(repeated(_item(lark, item.item), item.low, item.high))
    raise ValueError("it has an anchor in its middle, or an anchor or look-ahead that repeats")


def _looks_around(item: Item) -> bool:
    if isinstance(item, Group):
        return any(_looks_around(each) for option in item.options for each in option)
    return isinstance(item, Anchor | LookAhead)

"""Tells whether one value could fit two shapes. In doubt, it could."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kdtree_jax.text.grammar.schema import strings
from kdtree_jax.text.grammar.schema.scalars import number_fits
from kdtree_jax.text.grammar.schema.shapes import (
    Array,
    Constants,
    Number,
    Object,
    Shape,
    Text,
    Value,
)

_DEEPEST = 4  # levels to search for a difference


def may_overlap(
    first: Shape, second: Shape, shapes: Callable[[Value], list[Shape]], depth: int = 0
) -> bool:
    def values_may(first: Value, second: Value) -> bool:
        pairs = ((a, b) for a in shapes(first) for b in shapes(second))
        return any(depth == _DEEPEST or may_overlap(a, b, shapes, depth + 1) for a, b in pairs)

    if first.kind != second.kind:
        return False
    with suppress(strings.TooComplexError):
        match first, second:
            case Constants(), Constants():
                return not set(first.values).isdisjoint(second.values)
            case (Constants() as listed, other) | (other, Constants() as listed):
                return any(_fits(other, value) for value in listed.values)
            case Number(), Number():
                return _ranges_meet((first.low, first.high), (second.low, second.high))
            case Text(), Text():
                lengths = ((each.min_length, each.max_length) for each in (first, second))
                both = Text(patterns=first.patterns + second.patterns)
                return _ranges_meet(*lengths) and strings.is_possible(both)
            case Array(), Array() if _counts_meet(first, second):
                listed_items = max(len(first.first_items), len(second.first_items))
                needed = range(min(max(first.fewest, second.fewest), listed_items + 1))
                return all(values_may(first.item(i), second.item(i)) for i in needed)
            case Object(), Object() if _counts_meet(first, second):
                return all(
                    any(values_may(a, b) for a in _under(first, key) for b in _under(second, key))
                    for key in sorted(first.required | second.required)
                )
            case _:
                return False
    return True


def _fits(shape: Shape, value: Any) -> bool:
    if isinstance(shape, Number):
        return number_fits(shape, value)
    assert isinstance(shape, Text)
    return strings.fits(shape, value)


def _under(shape: Object, key: str) -> list[Value]:
    if key in shape.properties:
        return [shape.properties[key]]
    return [value for _, value in shape.others]


def _counts_meet(first: Array | Object, second: Array | Object) -> bool:
    return _ranges_meet((first.fewest, first.most), (second.fewest, second.most))


def _ranges_meet(*ranges: tuple[Any, Any]) -> bool:
    lows = [low for low, _ in ranges if low is not None]
    highs = [high for _, high in ranges if high is not None]
    return not lows or not highs or bool(max(lows) <= min(highs))

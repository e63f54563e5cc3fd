"""Merges the keywords of a branch's nodes into the shape of a string, a number or a constant."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from typing import Any

from kdtree_jax.errors import is_unicode
from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.limits import MAX_BOUNDED_DIVISOR, MAX_DIVISOR
from kdtree_jax.text.grammar.schema import strings
from kdtree_jax.text.grammar.schema.document import Document
from kdtree_jax.text.grammar.schema.formats import FORMATS
from kdtree_jax.text.grammar.schema.numbers import multiples
from kdtree_jax.text.grammar.schema.shapes import Constants, Number, Scalar, Text, Value, kind_of

_BOUND_DIGITS = 40  # a longer bound is rounded inwards, which keeps its regex small
_EVERY_VALUE: dict[str, list[Scalar]] = {"null": [None], "boolean": [True, False]}


def each(nodes: Value, keyword: str) -> list[Any]:
    return [node.keywords[keyword] for node in nodes if keyword in node.keywords]


def scalar_shape(document: Document, nodes: Value, kind: str) -> Constants | Text | Number | None:
    """None if no value of this kind fits."""
    values = _listed(nodes, kind)
    if values == []:
        return None
    if kind == "string":
        return _string_shape(document, nodes, values)
    if kind == "number":
        if (number := _number(nodes)) is None:
            return None
        if values is None:
            return _with_possible_step(document, nodes, number)
        values = [value for value in values if number_fits(number, value)]
        values = list(map(int, values)) if number.whole else values
    return Constants(kind, tuple(values)) if values else None


def number_fits(number: Number, value: Any) -> bool:
    if not -math.inf < value < math.inf:
        return False
    exact = _exact(value)
    return (
        (number.low is None or number.low <= exact)
        and (number.high is None or exact <= number.high)
        and (not number.whole or exact.denominator == 1)
        and (number.step is None or exact % Fraction(number.step) == 0)
    )


def _listed(nodes: Value, kind: str) -> list[Any] | None:
    """The values of this kind that every enum and const has, or None if they are not listed."""
    values = _EVERY_VALUE.get(kind)
    for constants in *each(nodes, "enum"), *([constant] for constant in each(nodes, "const")):
        of_kind = dict.fromkeys(value for value in constants if kind_of(value) == kind)
        values = list(of_kind) if values is None else [x for x in values if x in of_kind]
    return values


def _string_shape(
    document: Document, nodes: Value, values: list[str] | None
) -> Constants | Text | None:
    lengths = max(each(nodes, "minLength"), default=0), min(each(nodes, "maxLength"), default=None)
    patterns = [*each(nodes, "pattern"), *(FORMATS[name] for name in each(nodes, "format"))]

    def shape(text: Text) -> Constants | Text | None:
        if values is None:
            return text if strings.is_possible(text) else None
        fitting = tuple(x for x in values if is_unicode(x) and strings.fits(text, x))
        return Constants("string", fitting) if fitting else None

    try:
        return shape(Text(*lengths, tuple(dict.fromkeys(patterns))))
    except strings.TooComplexError as error:
        document.give_up(nodes[0].path, "pattern", f"with the string's other limits, {error}")
        return shape(Text(*lengths))


def _number(nodes: Value) -> Number | None:
    whole = any("number" not in types for types in each(nodes, "type"))
    step = Fraction(1) if whole else None
    for other in map(_exact, each(nodes, "multipleOf")):
        step = other if step is None else _least_common_multiple(step, other)
    low = _bound(each(nodes, "minimum"), each(nodes, "exclusiveMinimum"), step, 1)
    high = _bound(each(nodes, "maximum"), each(nodes, "exclusiveMaximum"), step, -1)
    if low is not None and high is not None and low > high:
        return None
    needs_step = step is not None and not (whole and step == 1)
    return Number(low, high, whole, _decimal(step, 1) if step and needs_step else None)


def _bound(
    included: list[float], excluded: list[float], step: Fraction | None, inwards: int
) -> Decimal | None:
    """The outermost value that fits. `inwards` is 1 for a lower bound, and -1 for an upper one."""
    if step is None:
        # A reader would round a number that is any closer to an excluded bound onto it.
        inside = (math.nextafter(bound, inwards * math.inf) for bound in excluded)
        bounds = [inwards * _exact(x) for x in (*included, *inside) if math.isfinite(x)]
    else:
        bounds = [math.ceil(inwards * _exact(x) / step) * step for x in included]
        bounds += [(inwards * _exact(x) // step + 1) * step for x in excluded]
    return _decimal(inwards * max(bounds), inwards) if bounds else None


def _with_possible_step(document: Document, nodes: Value, number: Number) -> Number:
    if number.step is None:
        return number
    divisor = int(f"{number.step:f}".replace(".", ""))
    limit = MAX_DIVISOR if not number.low and number.high is None else MAX_BOUNDED_DIVISOR
    if divisor <= limit and not library.byte_matcher(f"start: {multiples(number)}").is_error():
        return number
    document.give_up(nodes[0].path, "multipleOf", "it or a bound has too many digits")
    return Number(number.low, number.high, number.whole, step=None)


def _least_common_multiple(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


def _exact(number: float) -> Fraction:
    """As it was written: 0.1 is a tenth, though its float is not."""
    return Fraction(repr(number))


def _decimal(number: Fraction, inwards: int) -> Decimal:
    context = Context(_BOUND_DIGITS, ROUND_CEILING if inwards > 0 else ROUND_FLOOR)
    return context.divide(number.numerator, number.denominator)

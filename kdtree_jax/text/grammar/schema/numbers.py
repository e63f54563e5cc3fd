"""Writes JSON numbers."""

import json
from decimal import Decimal

from kdtree_jax.text.grammar.schema.digits import naturals
from kdtree_jax.text.grammar.schema.lark import Lark, either
from kdtree_jax.text.grammar.schema.shapes import Number

_ANY = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_ZERO = r"/0(\.0+)?([eE][+-]?0{1,3})?/"
_FRACTION = r"(\.[0-9]+)?"
_REST = "[0-9.eE+-]*"
_HIGHEST_EXPONENT = 999
# A regex cannot weigh any number of digits against an exponent. So a mantissa in a bounded number
# has one of these magnitudes: from 0.001 up to six digits before its point.
_MANTISSAS = range(-2, 7)


def number_symbol(lark: Lark, number: Number) -> str:
    if number.step is not None:
        return lark.rule(multiples(number))
    low, high = number.low, number.high
    if low is None and high is None and not number.whole:
        return lark.terminal(_ANY)
    options = []
    if (low is None or low <= 0) and (high is None or high >= 0):
        options.append('"0"' if number.whole else _ZERO)
    if high is None or high > 0:
        options.append(_positive(lark, low, high, number.whole))
    if low is None or low < 0:
        mirrored = (None if bound is None else bound.copy_negate() for bound in (high, low))
        options.append(f'"-" {_positive(lark, next(mirrored), next(mirrored), number.whole)}')
    return lark.terminal(either(options))


def multiples(number: Number) -> str:
    """A rule's body. Only llguidance's own converter can reach its test for divisibility."""
    limits = {"minimum": number.low, "maximum": number.high, "multipleOf": number.step}
    schema = {
        "type": "integer" if number.whole else "number",
        **{keyword: float(limit) for keyword, limit in limits.items() if limit is not None},
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"


def fixed_number(value: float) -> list[str]:
    """Its usual spellings. A whole number that the schema wrote as one has no other."""
    if isinstance(value, int):
        return [str(value)]
    exact = Decimal(repr(value)).normalize()
    spellings = [repr(value), f"{exact:f}"]
    if "e" in repr(value):
        spellings += f"{exact:e}", f"{exact:e}".replace("+", "")
    return spellings


def _positive(lark: Lark, low: Decimal | None, high: Decimal | None, whole: bool) -> str:
    """The numbers above zero that lie within the bounds."""
    if low is not None and low <= 0:
        low = None
    if whole:
        return f"/{naturals(int(low or 1), None if high is None else int(high))}/"
    # A number of magnitude m is 0.ddd times 10^m. Its digits matter only at a bound's magnitude.
    least, most = (None if bound is None else bound.adjusted() + 1 for bound in (low, high))
    options = []
    for magnitude in dict.fromkeys(each for each in (least, most) if each is not None):
        parts = [_of_magnitudes(magnitude, magnitude)]
        if low is not None and magnitude == least:
            parts.append(_digits_above(low, or_equal=True))
        if high is not None and magnitude == most:
            parts.append(f"~{_digits_above(high, or_equal=False)}")
        options.append(" & ".join(parts))
    if least is None or most is None or least + 1 < most:
        options.append(
            _of_magnitudes(None if least is None else least + 1, None if most is None else most - 1)
        )
    return lark.terminal(either(options))


def _of_magnitudes(least: int | None, most: int | None) -> str:
    options = _without_exponent(least, most)
    for own in _MANTISSAS:
        lowest = -_HIGHEST_EXPONENT if least is None else least - own
        highest = _HIGHEST_EXPONENT if most is None else most - own
        options.append(f"{_without_exponent(own, own)[0]}[eE]{_exponents(lowest, highest)}")
    return f"/{'|'.join(options)}/"


def _without_exponent(least: int | None, most: int | None) -> list[str]:
    options = []
    if most is None or most > 0:
        more_digits = f"{max(least or 1, 1) - 1},{'' if most is None else most - 1}"
        options.append(f"[1-9][0-9]{{{more_digits}}}{_FRACTION}")
    if least is None or least <= 0:
        zeros = f"{max(-(most or 0), 0)},{'' if least is None else -least}"
        options.append(rf"0\.0{{{zeros}}}[1-9][0-9]*")
    return options


def _exponents(lowest: int, highest: int) -> str:
    options = []
    if highest >= 0:
        options.append(rf"\+?0{{0,2}}{naturals(max(lowest, 0), highest)}")
    if lowest <= 0:
        options.append(f"-0{{0,2}}{naturals(max(-highest, 0), -lowest)}")
    return f"({'|'.join(options)})"


def _digits_above(bound: Decimal, *, or_equal: bool) -> str:
    """Compares significant digits alone, wherever the point stands."""
    digits = "".join(map(str, bound.as_tuple().digits)).rstrip("0")
    rest = "" if or_equal else "[0.]*[1-9]"
    for digit in reversed(digits):
        higher = "" if digit == "9" else f"[{int(digit) + 1}-9]|"
        rest = rf"\.?({higher}{digit}{rest})"
    return f"/[0.]*{rest}{_REST}/"

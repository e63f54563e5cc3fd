"""The one error type for mistakes that a user can fix."""

import math
from numbers import Integral, Real
from typing import Any


class UserError(ValueError):
    """Bad input. The message is one line that names the cause, and the fix if there is one."""


def require_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    # Every streamed token passes here, and a check against Integral is slow.
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise UserError(f"{name} must be an integer {wanted}, got {value!r}")
    return int(value)


def require_positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise UserError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def require_choice[T](name: str, value: T, choices: tuple[T, ...]) -> T:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
    return value

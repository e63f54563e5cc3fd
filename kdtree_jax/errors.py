"""The errors that a user can fix, and the checks of values that raise them."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from typing import Any

MAX_NESTING = 100  # levels of lists and objects in a message, a tool or a batch file's entry
_MAX_MESSAGE = 1000
_BRIEF = reprlib.Repr(maxlevel=2, maxstring=60, maxother=60)


class UserError(ValueError):
    """Bad input. The message is one line that names the cause, and the fix if there is one."""

    def __init__(self, message: str) -> None:
        # Paths and other libraries' messages may carry a user's text too.
        super().__init__(one_line(message, _MAX_MESSAGE))


class PromptTooLongError(UserError):
    """The context cannot hold it. An agent answers this one by shortening its history."""


class MixedModelError(RuntimeError):
    """An update of the weights failed midway. Nothing runs until another has repaired that."""


class MachineError(RuntimeError):
    """The devices do not work as the model needs. The message names the fix."""


class HangError(MachineError):
    """Work on a device never ended. An orderly exit would wait for it, so use `os._exit`."""


def one_line(text: str, limit: int) -> str:
    """Cuts the middle out of a long text, and escapes what a terminal or a log would obey."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    text = " ".join(text.splitlines())
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def message_of(error: BaseException) -> str:
    """Its type, if it says nothing itself."""
    return str(error) or type(error).__name__


def is_unicode(text: str) -> bool:
    """Whether it has no lone surrogate, which is half of a character."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def quote(value: Any) -> str:
    """A user's value, short enough for an error."""
    try:
        return one_line(_BRIEF.repr(value), 120)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def python_scalar(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own. Anything else is returned as it is."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind in ("b", "i", "u", "f") and value.shape == ():
        with suppress(TypeError):  # a tracer has no value
            return value.item()
    return value


def require_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    whole = type(value) is int  # every prompt token passes here, and the full check is slow
    if not whole:
        value = python_scalar(value)
        whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise UserError(f"{name} must be an integer {wanted}, got {quote(value)}")
    return int(value)


def require_bool(name: str, value: Any) -> bool:
    """A string such as "false" is refused, since Python would take it for true."""
    value = python_scalar(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise UserError(f"{name} must be True or False, got {quote(value)}")
    return bool(value)


def require_positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise UserError(f"{name} must be a positive number, got {quote(value)}")
    return float(value)


def require_choice[T](name: str, value: T, choices: tuple[T, ...]) -> T:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise UserError(f"{name} must be one of {listed}, got {quote(value)}")
    return value


def require_shallow(name: str, value: Any, levels: int = MAX_NESTING) -> None:
    """Refuses nesting that would overflow the stack of whatever walks the value next."""
    if isinstance(value, Mapping | list | tuple):
        if not levels:
            raise UserError(f"{name} is nested more than {MAX_NESTING} levels deep")
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, str | int):
                require_shallow(name, item, levels - 1)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Says where a user's mistake was made."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

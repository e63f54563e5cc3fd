"""Checks one setting of a request, and gives it in its one form. Every error names it."""

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any

from kdtree_jax.errors import (
    UserError,
    is_unicode,
    python_scalar,
    quote,
    require_int,
    require_shallow,
)

INT32_MAX = 2**31 - 1
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096  # characters
MAX_STOP_IDS = 1024
MAX_SALT_LENGTH = 1024  # characters
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_CHOICE_CHARACTERS = 100_000  # all together
_MAX_BIAS = 100


def require_number(name: str, value: Any, low: float, high: float) -> float:
    value = python_scalar(value)
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else low - 1
    if not low <= number <= high:
        wanted = f"from {_in_full(low)} to {_in_full(high)}"
        raise UserError(f"{name} must be a number {wanted}, got {quote(value)}")
    return float(number)


def require_top_k(value: Any) -> int:
    """vLLM and SGLang turn top-k off with -1, and transformers with None."""
    value = python_scalar(value)
    is_off = value is None or (isinstance(value, int) and value == -1)
    return 0 if is_off else require_int("top_k", value, 0, INT32_MAX)


def require_logprobs(name: str, value: Any) -> bool | int:
    """False, True, or a count of alternatives. As in vLLM, None is off, and 0 has none."""
    value = python_scalar(value)
    if value is None or isinstance(value, bool):
        return bool(value)
    return require_int(name, value, 0, MAX_TOP_LOGPROBS) or True


def require_stops(value: Any) -> tuple[str, ...]:
    stops = _as_tuple("stop", [value] if isinstance(value, str) else value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise UserError(f"stop must be a non-empty string or a list of them, got {quote(value)}")
    if len(stops) > MAX_STOPS:
        raise UserError(f"stop has {len(stops):,} strings, and the limit is {MAX_STOPS}")
    if (longest := max(map(len, stops), default=0)) > MAX_STOP_LENGTH:
        raise UserError(
            f"a stop string has {longest:,} characters, and the limit is {MAX_STOP_LENGTH:,}"
        )
    return stops


def require_stop_ids(values: Any) -> tuple[int, ...]:
    ids = _as_tuple("stop_token_ids", values)
    if len(ids) > MAX_STOP_IDS:
        raise UserError(f"stop_token_ids has {len(ids):,} ids, and the limit is {MAX_STOP_IDS:,}")
    return tuple(require_int("each of stop_token_ids", each, 0, INT32_MAX) for each in ids)


def require_logit_bias(value: Any) -> dict[int, float] | None:
    """JSON spells its keys as strings."""
    if not (value is None or isinstance(value, Mapping)):
        raise UserError(f"logit_bias must be a dict from token id to bias, got {quote(value)}")
    if not value:
        return None
    if len(value) > MAX_BIASES:
        raise UserError(f"logit_bias has {len(value):,} ids, and the limit is {MAX_BIASES:,}")
    biases = {}
    for key, bias in value.items():
        spelled = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token_id = require_int("each id of logit_bias", int(key) if spelled else key, 0, INT32_MAX)
        if token_id in biases:
            raise UserError(f"logit_bias has the id {token_id} twice")
        biases[token_id] = require_number("each value of logit_bias", bias, -_MAX_BIAS, _MAX_BIAS)
    return biases


def require_regex(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise UserError(f"regex must be a non-empty string, got {quote(value)}")
    if value and not is_unicode(value):
        raise UserError(f"regex holds half of a character (a lone surrogate): {quote(value)}")
    return value


def require_choices(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    choices = _as_tuple("choice", value)
    if not choices or not all(isinstance(each, str) and each for each in choices):
        raise UserError(f"choice must be a list of non-empty strings, got {quote(value)}")
    if (size := sum(map(len, choices))) > MAX_CHOICE_CHARACTERS:
        raise UserError(
            f"choice has {size:,} characters, and the limit is {MAX_CHOICE_CHARACTERS:,}"
        )
    if not all(map(is_unicode, choices)):
        raise UserError(f"choice holds half of a character (a lone surrogate): {quote(value)}")
    return tuple(map(str, choices))


def require_thinking_budget(value: Any, name: str = "thinking_token_budget") -> int | None:
    """vLLM lifts the limit with -1."""
    budget = -1 if value is None else require_int(name, value, -1, INT32_MAX)
    return None if budget == -1 else budget


def require_truncation(value: Any) -> int | None:
    if value is None:
        return None
    if count := require_int("truncate_prompt_tokens", value, -1, INT32_MAX):
        return count
    raise UserError("truncate_prompt_tokens is 0, which would leave no prompt; drop it")


def require_schema(value: Any) -> str:
    """As JSON, in which None is null."""
    if not isinstance(value, dict | None):
        raise UserError(f"json_schema must be a dict, got {quote(value)}")
    require_shallow("json_schema", value)
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"json_schema is not JSON: {error}") from None


def require_salt(value: Any) -> str | None:
    if not (value is None or (isinstance(value, str) and value)):
        raise UserError(f"cache_salt must be a non-empty string, got {quote(value)}")
    if value and len(value) > MAX_SALT_LENGTH:
        raise UserError(
            f"cache_salt has {len(value):,} characters, and the limit is {MAX_SALT_LENGTH:,}"
        )
    return value


def _in_full(number: float) -> str:
    return f"{number:,f}".rstrip("0").rstrip(".")


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    # Bytes would read as ids, and an array of no dimensions cannot be iterated.
    is_list = hasattr(values, "__iter__") and getattr(values, "ndim", 1) == 1
    if not is_list or isinstance(values, str | bytes | dict):
        raise UserError(f"{name} must be a list, got {quote(values)}")
    return tuple(values)

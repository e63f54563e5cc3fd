"""Checks the keywords of one subschema, and brings older drafts' spellings to today's."""

import math
from collections.abc import Callable
from typing import Any

from kdtree_jax.errors import quote
from kdtree_jax.text.grammar.limits import MAX_KEY_PATTERNS
from kdtree_jax.text.grammar.schema.formats import FORMATS
from kdtree_jax.text.grammar.schema.shapes import Text
from kdtree_jax.text.grammar.schema.strings import is_possible

Keywords = dict[str, Any]

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
MAX_COUNT = 2**24  # no output is this long, so a higher limit on a length is none
# Those that cannot be enforced, each with the type that it concerns.
UNSUPPORTED = {
    "uniqueItems": "array",
    "contains": "array",
    "unevaluatedItems": "array",
    "unevaluatedProperties": "object",
    "dependentRequired": "object",
    "dependentSchemas": "object",
    "dependencies": "object",
    "not": None,
    "if": None,
    "$dynamicRef": None,
    "$recursiveRef": None,
}
_COMBINING = "$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"
# Without the first, the second would apply to more than its author meant.
_LEFT_OVER_BY = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def checked_keywords(schema: Keywords, give_up: Callable[[str, str], None]) -> Keywords:
    """Those that restrict a value. `give_up(keyword, reason)` is told of each malformed one."""
    schema = _modernised(schema)
    checked = {}
    malformed = []
    for keyword, value in schema.items():
        if keyword in _CHECKS and not _is_harmless(keyword, schema):
            try:
                checked[keyword] = _CHECKS[keyword](value)
            except ValueError as error:
                give_up(keyword, str(error))
                malformed.append(keyword)
    for keyword in malformed:
        leave_out(checked, keyword)
    return checked


def leave_out(keywords: Keywords, keyword: str) -> None:
    keywords.pop(keyword, None)
    keywords.pop(_LEFT_OVER_BY.get(keyword, keyword), None)


def _modernised(schema: Keywords) -> Keywords:
    # Serialisers write null for a keyword that was never set.
    schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    if not any(keyword in schema for keyword in _COMBINING):
        if "unevaluatedProperties" in schema:
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        if "unevaluatedItems" in schema and "contains" not in schema:
            schema.setdefault("items", schema.pop("unevaluatedItems"))
    if "not" in schema and _allows_all(schema["not"]):  # zod's way to write `false`
        return {"anyOf": []}
    return schema


def _is_harmless(keyword: str, schema: Keywords) -> bool:
    """Whether every value meets it."""
    value = schema[keyword]
    match keyword:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not" | "required" | "nullable":
            return value is False
        case "if":
            return all(_allows_all(schema.get(each, True)) for each in ("then", "else"))
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return value == [] or (
                isinstance(value, dict) and all(map(_allows_all, value.values()))
            )
        case "format":
            return not isinstance(value, str) or value not in FORMATS
        case "maxLength" | "maxItems" | "maxProperties":
            return _is_number(value) and value > MAX_COUNT
        case "minimum" | "exclusiveMinimum":
            return bool(value == -math.inf)
        case "maximum" | "exclusiveMaximum":
            return bool(value == math.inf)
    return False


def _allows_all(schema: Any) -> bool:
    if isinstance(schema, dict):
        return not any(keyword in _CHECKS for keyword in schema)
    return schema is True or schema == []


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _wanting(wanted: str, test: Callable[[Any], object]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError(f"it must be {wanted}, got {quote(value)}")
        return value

    return check


def _types(value: Any) -> list[str]:
    """Gemini's schemas have them in capitals."""
    names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
    if not names or any(name not in TYPES for name in names):
        raise ValueError(f"it must be among {', '.join(TYPES)}, got {quote(value)}")
    return names


def _count(value: Any) -> int:
    if not (_is_number(value) and 0 <= value <= MAX_COUNT and value == int(value)):
        raise ValueError(f"it must be an integer from 0 to {MAX_COUNT:,}, got {quote(value)}")
    return int(value)


def _by_name(value: Any) -> Keywords:
    """PHP writes an empty object as `[]`."""
    if not isinstance(value, dict) and value != []:
        raise ValueError(f"it must be an object, got {quote(value)}")
    return dict(value)


def _pattern(value: Any) -> str:
    try:
        is_possible(Text(patterns=(_string(value),)))  # raises if it is malformed
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    return str(value)


def _by_pattern(value: Any) -> Keywords:
    if len(_by_name(value)) > MAX_KEY_PATTERNS:
        raise ValueError(f"it has {len(value):,} patterns, and the limit is {MAX_KEY_PATTERNS}")
    return {_pattern(pattern): schema for pattern, schema in _by_name(value).items()}


def _is_float(value: Any) -> bool:
    return _is_number(value) and -math.inf < value < math.inf and abs(value) < 2**1024 - 2**970


def _as_given(value: Any) -> Any:
    return value


_string = _wanting("a string", lambda value: isinstance(value, str))
_list = _wanting("a list", lambda value: isinstance(value, list))
_bound = _wanting("a finite number", _is_float)
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "type": _types,
    "nullable": _wanting("true or false", lambda value: value is True),
    "required": _wanting(
        "a list of names", lambda x: isinstance(x, list) and all(isinstance(y, str) for y in x)
    ),
    "multipleOf": _wanting("a positive number", lambda value: _is_float(value) and value > 0),
    "pattern": _pattern,
    "properties": _by_name,
    "patternProperties": _by_pattern,
    **dict.fromkeys(["$ref", "format"], _string),
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], _list),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _bound),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _count),
    **dict.fromkeys(["minProperties", "maxProperties"], _count),
    # A subschema is checked when it is reached.
    **dict.fromkeys(["const", "items", "additionalProperties", "propertyNames"], _as_given),
    **dict.fromkeys(UNSUPPORTED, _as_given),
}

"""Checks a JSON schema, and writes it as a rule of a Lark grammar."""

import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from kdtree_jax.errors import UserError, quote
from kdtree_jax.text.grammar.compiler import find_problem
from kdtree_jax.text.tools.typescript import fields_in_order

Schema = dict[str, Any]

MAX_SCHEMA_CHARACTERS = 500_000  # as JSON, for all of a request's schemas together
# llguidance follows references by recursion, and overflows the stack at about twice this.
MAX_SCHEMA_DEPTH = 600
# Bounded, or a model could go on with white space until max_tokens.
_WHITE_SPACE = r" |\n{1,2}[ \t]{0,40}"
_BY_NAME = "properties", "patternProperties", "dependentSchemas", "$defs", "definitions"
_DATA = "const", "enum", "default", "examples"
# Words in llguidance's messages that leave the keyword unsaid.
_KEYWORDS = {
    "patternProperty": "patternProperties",
    "regex": "pattern",
    "Pointer": "$ref",
    "Resource": "$ref",
    "Anchor": "$ref",
    "URI": "$ref or $id",
}


def require_small(schemas: list[Any], label: str) -> None:
    if (size := sum(len(json.dumps(each, ensure_ascii=False)) for each in schemas)) > (
        MAX_SCHEMA_CHARACTERS
    ):
        raise UserError(f"{label}: {size:,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}")


def strict_rule(schema: Schema, label: str) -> str:
    """Enforces all of the schema, or says which keyword it cannot."""
    if (problem := _problem(schema)) is None:
        return _rule(schema)
    keyword = next((f"{name}: " for word, name in _KEYWORDS.items() if word in problem), "")
    problem = problem.partition(" Enable '")[0]  # advice about an option of llguidance's
    raise UserError(f"{label} cannot be enforced: {keyword}{problem}")


def lenient_rule(schema: Schema) -> str:
    """Enforces what it can of an object's schema, and at least that the value is an object."""
    candidates = _ever_looser(schema)
    enforceable = next(each for each in candidates if _problem(each, lenient=True) is None)
    return _rule(enforceable, lenient=True)


def in_shown_order(schema: Schema, *, required_first: bool) -> Schema:
    """Properties must come in their schema's order, and Kimi is shown them in another."""
    schema = deepcopy(schema)
    for node, _ in _subschemas(schema):
        if isinstance(properties := node.get("properties"), dict):
            by_need = required_first and isinstance(node.get("required"), list)
            order = fields_in_order(node) if by_need else sorted(properties)
            node["properties"] = {name: properties[name] for name in order}
    return schema


def _rule(schema: Schema, *, lenient: bool = False) -> str:
    options = {
        "whitespace_pattern": _WHITE_SPACE,
        "lenient": lenient,
        "json_allow_general_unicode_escapes": True,  # or a begun \u could only go on with 00
    }
    schema = {**schema, "x-guidance": options}
    # Only a reference by address needs the root's $id, and many that people write are no URI.
    if all(reference.startswith("#") for reference in _reference_depths(schema)):
        schema.pop("$id", None)
    return f"%json {json.dumps(schema)}"


def _problem(schema: Schema, *, lenient: bool = False) -> str | None:
    # A chain passes each reference at most once, so this bounds its length.
    if (depth := sum(_reference_depths(schema).values())) > MAX_SCHEMA_DEPTH:
        return f"its $ref targets may nest {depth:,} deep, and the limit is {MAX_SCHEMA_DEPTH}"
    try:
        json.dumps(schema, allow_nan=False)
    except ValueError:
        return f"{quote(schema)} has NaN or an infinity, which JSON lacks"
    return find_problem(f"start: {_rule(schema, lenient=lenient)}")


def _ever_looser(schema: Schema) -> Iterator[Schema]:
    yield schema
    schema = deepcopy(schema)
    for node, _ in _subschemas(schema):
        _drop_unenforceable(node)
    yield schema
    for node, _ in _subschemas(schema):
        node.pop("$ref", None)
    yield schema
    yield {"type": "object", "required": schema.get("required", [])}
    yield {"type": "object"}


def _drop_unenforceable(node: Schema) -> None:
    """Tries each keyword that holds no schema on its own."""
    for keyword, value in list(node.items()):
        holds_schemas = keyword in _BY_NAME or isinstance(value, dict)
        holds_schemas |= isinstance(value, list) and any(isinstance(each, dict) for each in value)
        if holds_schemas or keyword in ("$ref", "description", "title"):
            continue
        if _problem({keyword: value}, lenient=True):
            del node[keyword]
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and _problem(
        {"patternProperties": dict.fromkeys(patterns, True)}
    ):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # it would now forbid those names


def _reference_depths(schema: Schema) -> dict[str, int]:
    """How deep in the document each reference is, at most."""
    depths: dict[str, int] = {}
    for node, depth in _subschemas(schema, with_data=True):
        if isinstance(reference := node.get("$ref"), str):
            depths[reference] = max(depth, depths.get(reference, 1))
    return depths


def _subschemas(
    value: Any, depth: int = 0, *, with_data: bool = False
) -> Iterator[tuple[Schema, int]]:
    """Each with its depth, parents first. A reference may point even into data, or at a map."""
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item, depth, with_data=with_data)
    elif isinstance(value, dict):
        yield value, depth
        for keyword, item in value.items():
            if keyword in _BY_NAME and isinstance(item, dict):
                if with_data:
                    yield item, depth + 1
                item = list(item.values())
            if with_data or keyword not in _DATA:
                yield from _subschemas(item, depth + 1, with_data=with_data)

"""Declares tools in the TypeScript that Kimi was trained on.

It is not always valid TypeScript. The oddities, such as Python's `None` in an enum, are Moonshot's,
and the prompt must have them to give the same tokens.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Schema = Any  # a dict, or true or false

_INDENT = "  "
_ROOT = "parameters"
_SIMPLE_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_ENUM_TYPES: dict[str, Any] = {
    "string": str,
    "number": int | float,
    "integer": int,
    "boolean": bool,
    "null": type(None),
}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_COMBINING = "allOf", "anyOf", "oneOf", "then", "else"
_FIELD_SOURCES = "$ref", "patternProperties", "const", "enum"


class _InexpressibleError(Exception):
    """Moonshot's converter fails on this schema."""


def declare(tools: Sequence[Mapping[str, Any]]) -> str | None:
    """The tools' keys must be sorted. None means that all the tools go as JSON instead."""
    functions = [tool["function"] for tool in tools if tool["type"] == "function"]
    try:
        body = "\n".join(_Function(function).declaration() for function in functions)
    except (_InexpressibleError, AttributeError, LookupError, TypeError):  # or it is no schema
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{body}\n}}\n" if body else None


class _Function:
    def __init__(self, function: Mapping[str, Any]) -> None:
        self._function = function
        self._root = function.get("parameters", {})
        self._definitions = self._root.get("$defs", {})
        self._refers_to_root = False

    def declaration(self) -> str:
        if _hides_fields(self._root):  # Moonshot would show no such argument, or none at all
            raise _InexpressibleError
        arguments = self._object(self._root, "")
        interfaces = [
            f"{_comment(_description(schema), '')}interface {name} {self._type(schema, '')}\n"
            for name, schema in self._definitions.items()
        ]
        if self._refers_to_root:
            by_name = sorted(self._root.get("properties", {}))
            interfaces.insert(0, f"interface {_ROOT} {self._object(self._root, '', by_name)}\n")
            arguments = _ROOT
        comment = _comment(self._function.get("description", ""), "")
        signature = f"type {self._function['name']} = (_: {arguments}) => any;"
        return "".join([*interfaces, comment, signature])

    def _type(self, schema: Schema, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        match _deciding_keyword(schema):
            case "$ref":
                return self._reference(schema["$ref"])
            case "anyOf":
                return " | ".join(self._type(member, indent) for member in schema["anyOf"])
            case "enum":
                return _enum(schema)
            case None:
                return "any"
        if (kind := schema["type"]) == "object":
            if _hides_fields(schema):
                raise _InexpressibleError
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items", {}), indent)
        return " | ".join(_SIMPLE_TYPES[each] for each in _listed(kind))

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return _ROOT
        name = target.removeprefix("#/$defs/")
        if name == target or name not in self._definitions:
            raise _InexpressibleError
        return name

    def _array(self, items: Schema, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Schema, indent: str, order: Sequence[str] | None = None) -> str:
        inner = indent + _INDENT
        lines = []
        required = schema.get("required", ())
        required = set(required) if isinstance(required, list) else required
        if order is None:
            order = sorted(schema.get("properties", {}), key=lambda x: (x not in required, x))
        for name in order:
            field = schema["properties"][name]
            mark = "" if name in required else "?"
            comments = _comments(field, inner) + _comment(_default(field), inner)
            lines.append(f"{comments}{inner}{name}{mark}: {self._type(field, inner)}")
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            lines.append(f"{inner}[k: string]: {kind}")
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else "{}"


def _hides_fields(schema: Schema) -> bool:
    """Whether an object has fields that its own `properties` do not list."""
    shown = schema.get("properties") or {}

    def has_others(part: Any) -> bool:
        if isinstance(part, list):
            return any(map(has_others, part))
        if not isinstance(part, dict):
            return False
        return (
            any(part.get(keyword) for keyword in _FIELD_SOURCES)
            or any(name not in shown for name in part.get("properties") or ())
            or any(has_others(part.get(keyword)) for keyword in _COMBINING)
            or has_others(list((part.get("dependentSchemas") or {}).values()))
        )

    return has_others(schema)


def _deciding_keyword(schema: Schema) -> str | None:
    keyword = next((key for key in ("$ref", "anyOf", "enum", "type") if key in schema), None)
    if not isinstance(schema, dict) or (schema and keyword is None):
        raise _InexpressibleError
    return keyword


def _enum(schema: Schema) -> str:
    values = schema["enum"]
    kinds = tuple(_ENUM_TYPES.get(kind, object) for kind in _listed(schema.get("type", "any")))
    if not all(isinstance(value, kinds) for value in values):
        raise _InexpressibleError
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _listed(kind: str | list[str]) -> list[str]:
    return [kind] if isinstance(kind, str) else kind


def _description(schema: Schema) -> str:
    return "" if isinstance(schema, bool) else schema.get("description") or ""


def _comments(schema: Schema, indent: str) -> str:
    """A schema's description, and then its limits."""
    limits = []
    decided_by_type = not isinstance(schema, bool) and _deciding_keyword(schema) == "type"
    if decided_by_type and isinstance(kind := schema["type"], str):  # a list of types shows none
        limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(kind, ()) if key in schema]
    line = f"{indent}// {', '.join(limits)}\n" if limits else ""
    return _comment(_description(schema), indent) + line


def _default(schema: Schema) -> str:
    if isinstance(schema, bool) or (value := schema.get("default")) is None:
        return ""
    return f"Default: {value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}"


def _comment(text: str, indent: str) -> str:
    lines = text.split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)

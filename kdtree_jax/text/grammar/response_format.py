"""OpenAI's way to ask for JSON."""

from collections.abc import Mapping
from typing import Any

from kdtree_jax.errors import UserError, quote

_LABELS = {"name", "description", "strict"}


def schema_of(response_format: Any) -> dict[str, Any] | None:
    """The `json_schema` that it stands for, or None for free text."""
    if response_format is None:
        return None
    if isinstance(response_format, Mapping):
        match response_format.get("type"), _schemas_in(response_format):
            case "text", []:
                return None
            case "json_object" | "json_schema", [dict(schema), *copies]:
                if all(copy == schema for copy in copies):
                    return schema
            case "json_object", []:
                return {"type": "object"}
            case "json_schema", [] if response_format.get("json_schema"):  # it has only a name
                return {"type": "object"}
    raise UserError(
        "response_format needs the type text, json_object, or json_schema with one schema, at "
        f"json_schema.schema; got {quote(response_format)}"
    )


def _schemas_in(fields: Mapping[str, Any]) -> list[Any]:
    """Other servers take the schema beside the type. Any unknown field may be part of a schema
    that was put in the wrong place, so it counts as a malformed one."""
    schemas = []
    for key, value in fields.items():
        if value is None or key in _LABELS or key == "type":
            continue
        if key == "json_schema" and isinstance(value, Mapping) and "type" not in value:
            schemas += _schemas_in(value)
        else:
            schemas.append(value if key in ("schema", "json_schema") else None)
    return schemas

"""OpenAI's way to ask for JSON."""

from typing import Any

from kdtree_jax.errors import UserError, quote


def schema_of(response_format: Any) -> dict[str, Any] | None:
    """The `json_schema` that it stands for, or None for free text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UserError(
        "response_format needs the type text, json_object, or json_schema with a "
        f"json_schema.schema, got {quote(response_format)}"
    )

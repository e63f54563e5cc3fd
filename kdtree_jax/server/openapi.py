"""The OpenAPI document. It is made from the routes and the classes that parse their bodies."""

import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from starlette.routing import BaseRoute, Route

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.server.api.body import Body, Section
from kdtree_jax.server.api.reply import Json
from kdtree_jax.version import __version__

_OBJECTS = list[dict[str, Any]]
# A body declares a field as `Any` if the library checks it, whose errors are clearer than
# pydantic's. A sampling setting then has its type from `SamplingParams`, and the others from here.
_TYPES: dict[str, Any] = get_type_hints(SamplingParams) | {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], int),
    **dict.fromkeys(["messages", "tools"], _OBJECTS),
    **dict.fromkeys(["system", "input"], str | list[str | dict[str, Any]]),
    "prompt": str | list[int] | list[str | list[int]],
    "tool_choice": str | dict[str, Any],
    "response_format": dict[str, Any],
    "stop_token_ids": list[int],
    "tokens": list[int],
    "seed": int,
    "edits": list[Any],
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_routes(routes: Sequence[BaseRoute]) -> Json:
    plain = [route for route in routes if isinstance(route, Route)]
    bodies = {route.path: getattr(route.endpoint, "body_type", None) for route in plain}
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values() if body],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsAccepted,
    )
    paths: dict[str, Json] = {}
    for route in plain:
        body = bodies[route.path]
        operation = _operation(route, _meaning(body) if body else route.endpoint.__doc__)
        operations = paths.setdefault(route.path_format, {})
        operations.update({method.lower(): operation for method in sorted(route.methods or ())})
        if body and "post" in operations:
            content = {"application/json": {"schema": references[body, "validation"]}}
            request_body = {"required": issubclass(body, Body), "content": content}
            operations["post"] = operation | {"requestBody": request_body}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kdtree-jax", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS],
    }


def _meaning(body: type) -> str | None:
    """A module that has one body describes it at its top."""
    return body.__doc__ or sys.modules[body.__module__].__doc__


def _operation(route: Route, meaning: str | None) -> Json:
    text = {"type": "string"}
    return {
        "summary": re.sub(r"\s+", " ", inspect.cleandoc(meaning or "").partition("\n\n")[0]),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": text}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": "The reply."},
            "default": {"description": "An error, whose `error.message` names the cause."},
        },
    }


class _AsAccepted(GenerateJsonSchema):
    """Adds what a `Section` takes besides its declared fields."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().model_schema(schema)
        section = schema["cls"]
        if not issubclass(section, Section):
            return described
        properties = described["properties"]
        for name, field in section.model_fields.items():
            key = field.alias or name
            if field.annotation is Any or "'items': {}" in str(properties[key]):
                properties[key] = _typed(name, properties[key])
            if not field.is_required():
                properties[key] = _or_null(properties[key])
        for name, values in section.NEUTRAL.items():
            meaning = "Not supported, except at a value that does nothing."
            properties[name] = {"enum": [*values, None], "description": meaning}
        for name in sorted(section.IGNORED):
            properties[name] = {"description": "A label or a hint. It does not change the answer."}
        return described


def _typed(name: str, declared: Json) -> Json:
    if name not in _TYPES:  # a test fails for that
        return declared
    kept = {key: declared[key] for key in ("default", "minItems") if key in declared}
    return TypeAdapter(_TYPES[name]).json_schema() | kept


def _or_null(declared: Json) -> Json:
    """A null counts as absent."""
    notes: Json = {key: declared.pop(key) for key in ("default", "title") if key in declared}
    branches = declared.get("anyOf", [declared])
    null = {"type": "null"}
    return {"anyOf": branches if null in branches else [*branches, null], **notes}

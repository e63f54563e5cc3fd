"""The tools of /v1/responses. The model knows only functions, so the other kinds become those."""

import json
from typing import Any, NamedTuple

from kdtree_jax.errors import quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.body import objects
from kdtree_jax.server.api.conversation import function_tool, past_call
from kdtree_jax.server.api.reply import Json
from kdtree_jax.text.tools.calls import ToolCall

# A custom tool takes free text, as Codex's apply_patch does.
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Origin(NamedTuple):
    """A function as the client declared it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self, tools: list[Any]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, _Origin] = {}
        for tool in objects("tools", tools):
            if tool.string("type") == "namespace":
                for member in tool.sections("tools"):
                    self._add(member, tool.string("name"))
            else:
                self._add(tool, None)

    def item(self, call: ToolCall) -> Json:
        """A call of the model's, as an item of the output."""
        name, namespace, is_custom = self._origins.get(call.name, _Origin(call.name))
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom and isinstance(text := json.loads(call.arguments).get("input"), str):
            return {"type": "custom_tool_call", **item, "input": text}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _add(self, tool: Fields, namespace: str | None) -> None:
        if (kind := tool.string("type")) not in ("function", "custom"):
            raise tool.error("type", f"is {quote(kind)}, but this server runs no tools; remove it")
        origin = _Origin(tool.string("name"), namespace, kind == "custom")
        name = _full_name(origin.name, namespace)
        self._origins[name] = origin
        description = tool.string("description", None)
        if kind == "function":
            parameters = tool.values.get("parameters")
            function = function_tool(name, description, parameters, tool.boolean("strict", False))
        else:
            if grammar := tool.section("format", {}).string("definition", None):
                description = f"{description or ''}\nThe input follows this grammar:\n{grammar}"
            function = function_tool(name, description, _ONE_TEXT, strict=True)
        self.functions.append(function)


def call_of(item: Fields) -> Json:
    """An item of the input, as a past call."""
    if item.string("type") == "custom_tool_call":
        arguments = json.dumps({"input": item.string("input")}, ensure_ascii=False)
    else:
        arguments = item.string("arguments")
    return past_call(item.string("call_id"), function_name(item), arguments)


def function_name(reference: Fields) -> str:
    return _full_name(reference.string("name"), reference.string("namespace", None))


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name

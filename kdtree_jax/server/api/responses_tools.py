"""The tools of /v1/responses. The model knows only functions, so the other kinds become those."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kdtree_jax.errors import quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.conversation import each_object, function_tool, named_choice, past_call
from kdtree_jax.server.api.reply import Json, arguments_of
from kdtree_jax.text.parts import as_json
from kdtree_jax.text.tools.calls import TOOL_NAME, ToolCall

_SEARCH = "tool_search"
# A custom tool takes free text, as Codex's apply_patch does.
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Tool(NamedTuple):
    kind: str  # function, custom or tool_search
    name: str  # as the client declared it
    namespace: str | None
    function: Json  # as the model sees it
    is_deferred: bool

    @property
    def full_name(self) -> str:
        return self.function["function"]["name"]


class Toolbox:
    def __init__(self, tools: list[Any]) -> None:
        self._tools = [each for tool in each_object("tools", tools) for each in _read(tool)]
        self._by_name = {tool.full_name: tool for tool in self._tools}
        self._loaded: dict[str, _Tool] = {}

    def load(self, item: Fields) -> list[str]:
        """Declares the tools of a search's result, and returns their names."""
        found = {
            each.full_name: each
            for tool in item.each_section("tools")
            if tool.string("type") in ("function", "custom", "namespace")
            for each in _read(tool)
        }
        self._loaded |= found
        self._by_name |= found
        return list(found)

    def functions(self) -> list[Json]:
        """Deferred tools wait for the client's search. Without one, they are declared at once."""
        defers = any(tool.kind == _SEARCH for tool in self._tools)
        given = [tool for tool in self._tools if not (defers and tool.is_deferred)]
        tools = [tool for tool in given if tool.full_name not in self._loaded]
        return [tool.function for tool in (*tools, *self._loaded.values())]

    def choice(self, tool_choice: Any) -> Any:
        """`tool_choice` as chat completions have it."""
        if not isinstance(tool_choice, dict):
            return tool_choice
        choice = Fields(tool_choice, "the body", "tool_choice.")
        if choice.string("type") != "allowed_tools":
            return named_choice(self._choose(choice))
        allowed = [named_choice(self._choose(each)) for each in choice.each_section("tools")]
        return {"type": "allowed_tools", "mode": choice.string("mode"), "tools": allowed}

    def item(self, call: ToolCall) -> Json:
        """A call of the model's, as an item of the output."""
        tool = self._by_name.get(call.name) or _Tool("function", call.name, None, {}, False)
        if tool.kind == _SEARCH:
            item = {"call_id": call.id, "execution": "client"}
            return {"type": "tool_search_call", **item, "arguments": arguments_of(call)}
        item = {"call_id": call.id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.kind == "custom" and isinstance(text := arguments_of(call).get("input"), str):
            return {"type": "custom_tool_call", **item, "input": text}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _choose(self, reference: Fields) -> str:
        """A tool that the request names is deferred no longer."""
        if (kind := reference.string("type")) not in ("function", "custom", _SEARCH):
            raise reference.error("type", f"must be function or custom, got {quote(kind)}")
        name = _SEARCH if kind == _SEARCH else _function_name(reference)
        if (tool := self._by_name.get(name)) and tool.is_deferred:
            self._loaded[name] = tool
        return name


def call_of(item: Fields) -> Json:
    """An item of the input, as a past call."""
    if item.string("type") == "custom_tool_call":
        arguments = as_json({"input": item.string("input", "")})
    else:
        arguments = item.values.get("arguments") or ""
    return past_call(item.string("call_id", None), _function_name(item), arguments)


def _read(tool: Fields) -> Iterator[_Tool]:
    kind = tool.string("type")
    if kind == "namespace":
        if not TOOL_NAME.fullmatch(namespace := tool.string("name")):
            raise tool.error("name", "must be 1 to 256 letters, digits or _ - . : /")
        yield from (_function(member, namespace) for member in tool.each_section("tools"))
    elif kind != _SEARCH:
        yield _function(tool, None)
    elif tool.string("execution", "server") == "client":
        parameters = tool.values.get("parameters")
        function = function_tool(_SEARCH, tool.string("description", None), parameters)
        yield _Tool(_SEARCH, _SEARCH, None, function, is_deferred=False)


def _function(tool: Fields, namespace: str | None) -> _Tool:
    if (kind := tool.string("type")) not in ("function", "custom"):
        raise tool.error("type", f"is {quote(kind)}, but this server runs no tools; remove it")
    name = tool.string("name")
    full_name = _full_name(name, namespace)
    description = tool.string("description", None)
    if kind == "function":
        parameters = tool.values.get("parameters")
        function = function_tool(full_name, description, parameters, tool.boolean("strict", False))
    else:
        if grammar := tool.section("format", {}).string("definition", None):
            description = f"{description or ''}\nThe input follows this grammar:\n{grammar}"
        function = function_tool(full_name, description, _ONE_TEXT, strict=True)
    return _Tool(kind, name, namespace, function, tool.boolean("defer_loading", False))


def _function_name(reference: Fields) -> str:
    return _full_name(reference.string("name"), reference.string("namespace", None))


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name

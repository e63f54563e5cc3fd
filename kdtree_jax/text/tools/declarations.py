"""Checks the tools that a request declares, and hands them to a template."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kdtree_jax.errors import UserError, quote
from kdtree_jax.text.messages import plain_data, without_nulls
from kdtree_jax.text.tools.calls import TOOL_NAME
from kdtree_jax.text.tools.formats import CallFormat
from kdtree_jax.text.tools.typescript import declare

Tool = Mapping[str, Any]
MAX_TOOLS = 1024  # the time to compile their grammar grows with the square of their number
_OTHER_SCHEMA_NAMES = "input_schema", "inputSchema", "parametersJsonSchema", "args_schema", "schema"


def check_tools(tools: Sequence[Tool] | None) -> tuple[Tool, ...]:
    """Each function comes back as `{"type": "function", "function": {"name": ..., ...}}`."""
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise UserError(f"tools must be a list, got {quote(tools)}")
    if len(tools) > MAX_TOOLS:
        raise UserError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}")
    checked = tuple(_check_tool(tool, f"tool {index}") for index, tool in enumerate(tools))
    for name, count in Counter(function_names(checked)).items():
        if count > 1:
            raise UserError(f"{count} tools are named {quote(name)}; give each its own name")
    return checked


def function_names(tools: Sequence[Tool]) -> list[str]:
    return [tool["function"]["name"] for tool in tools if tool["type"] == "function"]


def tool_variables(tools: Sequence[Tool], form: CallFormat | None) -> dict[str, Any]:
    """No tools are None, since Llama's template announces an empty list."""
    if not tools or form is None or not form.typescript:
        return {"tools": list(tools) or None}
    ordered = _sort_keys(list(tools))
    return without_nulls({"tools": ordered, "tools_ts_str": declare(ordered)})


def _check_tool(tool: Any, label: str) -> Tool:
    if not isinstance(tool := plain_data(tool, label), dict):
        raise UserError(f"{label} must be a dict with a type and a function, got {quote(tool)}")
    tool = without_nulls(tool)
    if tool.get("type", "function") != "function":
        return tool  # a template may know the type
    if "function" not in tool:  # the function's own fields, unwrapped
        tool = {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    function = without_nulls(tool["function"]) if isinstance(tool["function"], dict) else {}
    if not isinstance(name := function.get("name"), str) or not TOOL_NAME.fullmatch(name):
        raise UserError(
            f"{label} needs a name of 1 to 256 letters, digits or _ - . : /, got {quote(name)}"
        )
    # Or the tool would be shown, and called, without its arguments.
    if misnamed := next((key for key in _OTHER_SCHEMA_NAMES if key in function), None):
        raise UserError(f"{label} has its schema as {misnamed}; name it parameters")
    if "parameters" not in function and any(
        key in tool for key in ("parameters", *_OTHER_SCHEMA_NAMES)
    ):
        raise UserError(f"{label} has its schema beside its function; put it inside, as parameters")
    if "strict" in tool:  # some clients put it there
        function.setdefault("strict", tool["strict"])
    if function.get("parameters") == []:  # PHP's empty object
        function["parameters"] = {}
    for key, kind, wanted in ("description", str, "a string"), ("parameters", dict, "a schema"):
        if key in function and not isinstance(function[key], kind):
            raise UserError(f"{label} needs {wanted} as its {key}, got {quote(function[key])}")
    return {**tool, "type": "function", "function": function}


def _sort_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    return list(map(_sort_keys, value)) if isinstance(value, list) else value

"""Checks what a request says about which tools to call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kdtree_jax.errors import UserError, quote, require_bool
from kdtree_jax.text.tools.declarations import Tool

# "auto", "none", "required", or {"type": "function", "function": {"name": ...}}
ToolChoice = str | Mapping[str, Any] | None


class CallRules(NamedTuple):
    functions: Sequence[Mapping[str, Any]] = ()  # those that may be called
    required: bool = False
    several: bool = False  # whether a turn may have more than one call
    has_tools: bool = False  # whether the prompt declares any


def call_rules(tools: Sequence[Tool], choice: ToolChoice, parallel: bool | None) -> CallRules:
    """`tools` are already checked."""
    functions = [tool["function"] for tool in tools if tool["type"] == "function"]
    several = parallel is None or require_bool("parallel_tool_calls", parallel)
    if choice is None or choice in ("auto", "none"):
        return CallRules([] if choice == "none" else functions, False, several, bool(tools))
    if choice != "required":
        name = _chosen_name(choice)
        functions = [function for function in functions if function["name"] == name]
        several = False
        if not functions:
            raise UserError(f"tool_choice names {quote(name)}, which is not among the tools")
    if not functions:
        raise UserError("tool_choice is required, but there are no tools to call")
    return CallRules(functions, True, several, has_tools=True)


def _chosen_name(choice: Any) -> str:
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            return name
    raise UserError(
        'tool_choice must be auto, none, required or {"type": "function", "function": '
        f'{{"name": ...}}}}, got {quote(choice)}'
    )

"""OpenAI's `allowed_tools`: the prompt declares every tool, but only some may be called."""

from collections.abc import Mapping, Sequence
from typing import Any

from kdtree_jax.errors import UserError, quote
from kdtree_jax.text.tools.declarations import Tool, function_names


def callable_tools(tools: Sequence[Tool], choice: Any) -> tuple[Sequence[Tool], Any]:
    """The tools that `choice` lets the model call, and a plain choice among them."""
    if choice == "none":
        return (), choice
    if not isinstance(choice, Mapping) or choice.get("type") != "allowed_tools":
        return tools, choice
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*allowed]}:
            names = set(map(_name, allowed))
        case _:
            wanted = "a mode, auto or required, and a list of tools"
            raise UserError(f"tool_choice.allowed_tools needs {wanted}, got {quote(choice)}")
    if unknown := names.difference(function_names(tools)):
        raise UserError(f"tool_choice allows {quote(min(unknown))}, which is not among the tools")
    chosen = [tool for tool in tools if names.intersection(function_names([tool]))]
    return chosen, "none" if not chosen and mode == "auto" else mode


def _name(reference: Any) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise UserError(f"tool_choice allows {quote(reference)}, which names no function")

"""Checks a conversation as OpenAI's clients write it, and gives every message one plain form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from kdtree_jax.errors import MAX_NESTING, UserError, python_scalar, quote

Message = Mapping[str, Any]
MAX_MESSAGES = 50_000  # more than Kimi's context can hold


def text_messages(messages: Sequence[Message]) -> list[Message]:
    """Each message gets a string as its content, calls in one form, and no null fields."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [_text_message(f"message {index}", each) for index, each in enumerate(messages)]


def plain_data(value: Any, label: str, levels: int = MAX_NESTING) -> Any:
    """A copy made of JSON's types alone, so that every string in it can be found."""
    if isinstance(value, str):
        return require_unicode(value, label)
    if (value := python_scalar(value)) is None or isinstance(value, int | float):
        return value
    if not levels:
        raise UserError(f"{label} is nested more than {MAX_NESTING} levels deep")
    if hasattr(value, "model_dump"):  # a reply of the openai package, appended to the history
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):  # such as a ToolCall of ours
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            require_unicode(str(key), label): plain_data(item, label, levels - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, label, levels - 1) for item in value]
    return _Foreign(require_unicode(str(value), label))


def require_unicode(text: str, label: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{label} is not valid Unicode at character {error.start}") from None
    return text


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Templates would print a null as None, or take its key for a sign of something."""
    return {key: value for key, value in fields.items() if value is not None}


class _Foreign(str):
    """An object of another type as it prints. That will do for a date, but not for content."""


def _text_message(label: str, given: Any) -> Message:
    given = plain_data(given, label)
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise UserError(f"{label} must be a dict with a role")
    message = without_nulls(given)
    calls = _calls(message, label)
    if not ("content" in given or calls or message["role"] == "assistant"):
        raise UserError(f"{label} needs a string or a list of text parts as its content")
    content = message.get("content", "")
    message["content"] = _text(content, label) or _text(message.get("refusal", ""), label)
    if calls:
        message["tool_calls"] = calls
    if message["role"] == "function":  # OpenAI's older name
        message["role"] = "tool"
    # Clients and templates each know one of the two names.
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        if not isinstance(reasoning, str):
            raise UserError(f"{label} needs a string as its reasoning, got {quote(reasoning)}")
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _text(content: Any, label: str) -> str:
    if isinstance(content, str) and not isinstance(content, _Foreign):
        return content
    if not isinstance(content, list):
        raise UserError(f"{label} needs a string or a list of text parts as its content")
    texts: list[Any] = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        for part in content
    ]
    if not all(isinstance(text, str) and not isinstance(text, _Foreign) for text in texts):
        raise UserError(f"{label} has a part that is not text; images are not supported")
    return "".join(texts)


def _calls(message: dict[str, Any], label: str) -> list[dict[str, Any]]:
    """Takes the calls out of a message. `function_call` is OpenAI's older field."""
    older = message.pop("function_call", None)
    calls = message.pop("tool_calls", None) or ([older] if older else [])
    if not isinstance(calls, list):
        raise UserError(f"{label} needs a list as its tool_calls, got {quote(calls)}")
    if calls and message["role"] != "assistant":
        raise UserError(f"{label} has tool_calls, so its role must be assistant")
    return [_call(call, label) for call in calls]


def _call(call: Any, label: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise UserError(f"{label} has a tool call without a function's name: {quote(call)}")
    if not isinstance(arguments := function.get("arguments") or "{}", str | dict):
        raise UserError(f"{label} needs a JSON object as the arguments of {quote(name)}")
    function = {"name": name, "arguments": arguments}
    return without_nulls({"id": call.get("id"), "type": "function", "function": function})

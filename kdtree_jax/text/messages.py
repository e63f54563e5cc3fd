"""Checks a conversation as OpenAI's clients write it, and gives every message one plain form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from kdtree_jax.errors import MAX_NESTING, UserError, python_scalar, quote
from kdtree_jax.text.album import Album
from kdtree_jax.text.parts import as_json, read_answer, result_text, user_text

Message = Mapping[str, Any]
MAX_MESSAGES = 50_000  # more than Kimi's context can hold
_LONGEST_NAME = 256  # of any tool. Kimi's template repeats a call's name in each of its results


def text_messages(messages: Sequence[Message], album: Album | None = None) -> list[Message]:
    """Each message gets a string as its content, calls in one form, and no null fields.

    Images go to `album`. Without one, they count as unreadable.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    checked = [_text_message(f"message {i}", each, album) for i, each in enumerate(messages)]
    if (calls := sum(len(message.get("tool_calls", ())) for message in checked)) > MAX_MESSAGES:
        raise UserError(f"there are {calls:,} past calls, and the limit is {MAX_MESSAGES:,}")
    return checked


def is_result(message: Message) -> bool:
    return message["role"] in ("tool", "ipython")  # the second is Llama's name


def plain_data(value: Any, label: str, levels: int = MAX_NESTING) -> Any:
    """A copy made of JSON's types alone, so that every string in it can be found."""
    if isinstance(value, str):
        return mend_unicode(value)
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
            mend_unicode(str(k)): plain_data(item, label, levels - 1) for k, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_data(item, label, levels - 1) for item in value]
    foreign = _Foreign(mend_unicode(str(value)))
    foreign.original = value
    return foreign


def mend_unicode(text: str) -> str:
    """Half an emoji, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    if text.isascii():
        return text if type(text) is str else str.__str__(text)
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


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

    original: Any  # for an image's part, which may hold a Pillow image or a file's bytes


def _text_message(label: str, given: Any, album: Album | None) -> Message:
    given = plain_data(given, label)
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise UserError(f"{label} must be a dict with a role")
    message = without_nulls(given)
    if message["role"] == "function":  # OpenAI's older name
        message["role"] = "tool"
    if message["role"] == "user" and message.get("images"):  # Ollama's. No template prints it
        raise UserError(f"{label} has the field images; give them as image parts of its content")
    content = message.get("content", "")
    if message["role"] == "assistant":
        _read_answer(message, content, label)
    elif is_result(message) and _has_an_outcome(given):
        failed = message.pop("is_error", False) is True
        message["content"] = "Error: " * failed + result_text(content, album)
    elif "content" in given and (type(content) is str or isinstance(content, list)):
        message["content"] = user_text(content, f"{label}'s content", album=album)
    else:
        raise UserError(f"{label} needs a string or a list of text parts as its content")
    if calls := _calls(message, label):
        message["tool_calls"] = calls
    # Clients and templates each know one of the two names.
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        if not isinstance(reasoning, str):
            raise UserError(f"{label} needs a string as its reasoning, got {quote(reasoning)}")
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _has_an_outcome(result: Message) -> bool:
    """JavaScript leaves out an undefined content. With a strange key, it is only misnamed."""
    if "content" not in result:
        return result.keys() <= {"role", "tool_call_id", "name", "is_error"}
    return not isinstance(result["content"], _Foreign)


def _read_answer(message: dict[str, Any], content: Any, label: str) -> None:
    """Moves the thoughts and calls among its parts to their fields, unless they are there too."""
    if not (type(content) is str or isinstance(content, list)):
        raise UserError(f"{label} needs a string or a list of text parts as its content")
    answer = read_answer(content if isinstance(content, list) else [content])
    message["content"] = answer.text or result_text(message.get("refusal"))
    if answer.reasoning and not (message.get("reasoning") or message.get("reasoning_content")):
        message["reasoning"] = answer.reasoning
    if answer.calls and not message.get("tool_calls"):
        message["tool_calls"] = answer.calls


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
    match call:
        case {"custom": {"name": str(name), "input": text}}:  # of a tool that takes free text
            arguments: Any = {"input": text}
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = function.get("arguments") or "{}"
        case _:
            raise UserError(f"{label} has a tool call without a function's name: {quote(call)}")
    if not isinstance(arguments, str | dict):
        arguments = as_json(arguments)
    function = {"name": name[:_LONGEST_NAME], "arguments": arguments}
    return without_nulls({"id": call.get("id"), "type": "function", "function": function})

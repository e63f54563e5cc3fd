"""Reads a message's content parts, in OpenAI's, Anthropic's and the agents' spellings, as text.

A user can take back an attachment that the model cannot read, so that is refused. An agent cannot
take back what a tool returned, so that becomes a note.
"""

import base64
import json
import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from kdtree_jax.errors import UserError, quote, require_shallow

Unreadable = Callable[[str], str]  # is given what a part is, and returns its text or raises

_CALL_TYPES = "tool_use", "server_tool_use", "mcp_tool_use"
_TEXT_TYPES = "text", "input_text", "output_text", "refusal"
_THOUGHT_TYPES = (
    *("thinking", "redacted_thinking", "think"),
    *("reasoning", "reasoning_content", "reasoning_text", "summary_text"),
)
# Where clients put a thought's text. A summary stands in for a thought that is not given.
_THOUGHT_KEYS = "thinking", "think", "reasoning", "reasoning_content", "text", "content", "summary"
_MEDIA_TYPE = re.compile(
    r"(?:input_|output_|computer_)?(image|screenshot|audio|video)(?:_url|_reference|_pil)?"
)
_BASE64 = re.compile(r"(?:data:[^,]*,)?[A-Za-z0-9+/]{1000,}=*")
_BINARY_KEYS = "data", "base64", "blob", "url", "image_url", "file_data"
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;charset=utf-8)?;base64,", re.I)


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[dict[str, Any]]  # in OpenAI's form


def user_text(content: Any, where: str, skipped: Container[str] = ()) -> str:
    """Text parts are joined as they are, as templates do it. A document is set apart."""
    if type(content) is str:
        return content
    if not isinstance(content, list):
        raise UserError(f"{where} must be a string or a list of parts, got {quote(content)}")
    runs: list[list[str]] = [[]]
    for index, part in enumerate(content):
        if (text := _plain_text(part)) is not None:
            runs[-1].append(text)
        elif type_of(part) not in skipped:
            refuse = partial(_refuse, f"{where}[{index}]")
            text = _rich_text(part, refuse)
            runs += [[refuse(quote(type_of(part) or part)) if text is None else text], []]
    return _paragraphs(map("".join, runs))


def result_text(content: Any) -> str:
    """What a tool returned, with a line break between parts. Data of any other shape is JSON."""
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and any(isinstance(p, str) or _is_part(p) for p in content):
        return "\n".join(map(_past_text, content))
    return "" if content == [] else _past_text(content)


def read_answer(parts: list[Any]) -> Answer:
    """An assistant's turn, whose thoughts and calls may stand among its text."""
    thoughts, calls = [], []
    runs: list[list[str]] = [[]]
    for part in parts:
        if (kind := type_of(part)) in _THOUGHT_TYPES:
            thoughts.append(thought_text(part))
        elif kind in _CALL_TYPES:
            function = {"name": part.get("name"), "arguments": as_json(part.get("input") or {})}
            calls.append({"id": part.get("id"), "type": "function", "function": function})
        elif (text := _plain_text(part)) is not None:
            runs[-1].append(text)
        else:
            runs += [[_past_text(part)], []]
    return Answer(_paragraphs(thoughts), _paragraphs(map("".join, runs)), calls)


def thought_text(thought: dict[str, Any]) -> str:
    """Empty if it is encrypted."""
    for key in _THOUGHT_KEYS:
        value = thought.get(key)
        pieces = map(_plain_text, value) if isinstance(value, list) else [value]
        if text := "\n\n".join(piece for piece in pieces if isinstance(piece, str)):
            return text
    return ""


def type_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) else ""


def note(what: str) -> str:
    return f"[{what[0].upper() + what[1:]} is left out here, since this model cannot read it.]"


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise UserError("a call's arguments are nested too deeply") from None


def _refuse(where: str, what: str) -> NoReturn:
    raise UserError(f"{where} is {what}, but only text can be read; images are not supported")


def _is_part(value: Any) -> bool:
    return bool(type_of(value)) or (isinstance(value, dict) and value.keys() == {"text"})


def _plain_text(part: Any) -> str | None:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    return text if type(text) is str else None


def _past_text(part: Any) -> str:
    """A record with a `text` among its fields is no text part, and keeps them all."""
    is_text = isinstance(part, str) or type_of(part) in _TEXT_TYPES
    if (is_text or (_is_part(part) and len(part) == 1)) and (text := _plain_text(part)) is not None:
        return text
    text = _rich_text(part, note)
    return as_json(_without_media(part)) if text is None else text


def _rich_text(part: Any, unreadable: Unreadable) -> str | None:
    """None if its type is not one that we know."""
    require_shallow("a message's part", part)
    match part:
        case {"type": "document", "source": dict(source)}:
            body = _document_body(source, unreadable)
            return _lines(part.get("title"), part.get("context"), body)
        case {"type": "search_result", "content": content}:
            return _lines(part.get("title"), part.get("source"), _inner_text(content, unreadable))
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            text = _decode_text_file(file.get("file_data"))
            return _lines(file.get("filename"), unreadable("a file") if text is None else text)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:  # MCP's
            return _lines(resource.get("uri"), text)
        case {"type": "resource", "resource": {"blob": _}} | {"type": "container_upload"}:
            return unreadable("a file")
        case {"type": "compaction"}:  # Anthropic's summary of earlier turns
            return _lines(part.get("content"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} can now be called."
    if media := _MEDIA_TYPE.fullmatch(type_of(part)):
        return unreadable({"audio": "a recording", "video": "a video"}.get(media[1], "an image"))
    return None


def _document_body(source: dict[str, Any], unreadable: Unreadable) -> str:
    match source:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "content", "content": content}:
            return _inner_text(content, unreadable)
    return unreadable("a PDF or another binary document")


def _inner_text(content: Any, unreadable: Unreadable) -> str:
    def read(part: Any) -> str:
        text = _plain_text(part)
        return unreadable("an image") if text is None else text

    return "\n".join(map(read, content if isinstance(content, list) else [content]))


def _decode_text_file(data_url: Any) -> str | None:
    if isinstance(data_url, str) and (header := _TEXT_FILE.match(data_url)):
        with suppress(ValueError):  # it is not base64, or not UTF-8
            return base64.b64decode(data_url[header.end() :]).decode("utf-8-sig")
    return None


def _without_media(value: Any) -> Any:
    """Base64 and ciphertext would fill the context, and tell the model nothing."""
    if isinstance(value, list):
        return list(map(_without_media, value))
    if not isinstance(value, dict):
        return value
    return {
        key: note("binary data") if _is_binary(key, item) else _without_media(item)
        for key, item in value.items()
        if key != "encrypted_content"
    }


def _is_binary(key: str, value: Any) -> bool:
    return key in _BINARY_KEYS and isinstance(value, str) and bool(_BASE64.fullmatch(value))


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _lines(*texts: Any) -> str:
    return "\n".join(text for text in texts if text and isinstance(text, str))

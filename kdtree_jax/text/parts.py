"""Reads a message's content parts, in OpenAI's, Anthropic's and the agents' spellings, as text.

A user can take back an attachment that the model cannot read, so that is refused. An agent cannot
take back what a tool returned, so that becomes a note. With an album, an image goes there instead,
and leaves its mark in the text.
"""

import base64
import json
import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from kdtree_jax.errors import UserError, quote, require_shallow
from kdtree_jax.text.album import Album

# Is given what a part is and the part, and returns the text that stands for it, or raises.
Attach = Callable[[str, Any], str]

_IMAGE = "an image"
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
_IMAGE_KEYS = "image_url", "image", "image_pil", "url", "path", "file_data"
_BASE64 = re.compile(r"(?:data:[^,]*,)?[A-Za-z0-9+/]{1000,}=*")
_BINARY_KEYS = "data", "base64", "blob", "url", "image_url", "file_data"
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;charset=utf-8)?;base64,", re.I)


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[dict[str, Any]]  # in OpenAI's form


def user_text(
    content: Any, where: str, skipped: Container[str] = (), album: Album | None = None
) -> str:
    """Texts and images are joined as they are, as templates do it. A document is set apart."""
    if type(content) is str:
        return content
    if not isinstance(content, list):
        raise UserError(f"{where} must be a string or a list of parts, got {quote(content)}")
    runs: list[list[str]] = [[]]
    for index, part in enumerate(content):
        if (text := _plain_text(part)) is not None:
            runs[-1].append(text)
        elif type_of(part) not in skipped:
            place = f"{where}[{index}]"
            if (text := _rich_text(part, partial(_attach, album, place))) is None:
                refuse(place, quote(type_of(part) or part))
            if _medium(part) == _IMAGE:
                runs[-1].append(text)
            else:
                runs += [[text], []]
    return _paragraphs(map("".join, runs))


def result_text(content: Any, album: Album | None = None) -> str:
    """What a tool returned, with a line break between parts. Data of any other shape is JSON."""
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and any(isinstance(p, str) or _is_part(p) for p in content):
        return "\n".join(_past_text(part, album) for part in content)
    return "" if content == [] else _past_text(content, album)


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


def note(what: str, reason: str = "this model cannot read it") -> str:
    return f"[{what[0].upper() + what[1:]} is left out here, since {reason}.]"


def refuse(where: str, what: str, reason: str = "") -> NoReturn:
    if what == _IMAGE:
        raise UserError(f"{where} is an image, and images are not supported here: {reason}")
    raise UserError(f"{where} is {what}, which is not supported; send text or images")


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise UserError("a call's arguments are nested too deeply") from None


def _attach(album: Album | None, where: str | None, what: str, part: Any) -> str:
    """`where` is None for a part that cannot be taken back."""
    if album is not None and what == _IMAGE:
        return album.add(_image_source(part), where)
    return note(what) if where is None else refuse(where, what, "only text can be read")


def _medium(part: Any) -> str | None:
    """What an error or a note calls a part, if it is an image, a recording or a video."""
    if not (media := _MEDIA_TYPE.fullmatch(type_of(part))):
        return None
    return {"audio": "a recording", "video": "a video"}.get(media[1], _IMAGE)


def _image_source(part: Any) -> Any:
    match part:
        # Anthropic's, MCP's and LangChain's
        case {"source": {"data": str(data)}} | {"data": str(data)} | {"base64": str(data)}:
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case {"source": {"url": source}} | {"image_url": {"url": source}}:
            return getattr(source, "original", source)
    given = (part[key] for key in _IMAGE_KEYS if part.get(key) is not None)
    source = next(given, None)
    return getattr(source, "original", source)  # `plain_data` keeps a Pillow image there


def _is_part(value: Any) -> bool:
    return bool(type_of(value)) or (isinstance(value, dict) and value.keys() == {"text"})


def _plain_text(part: Any) -> str | None:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    # Some clients write every field of every part, so an image may come with an empty `text`.
    return text if type(text) is str and _medium(part) is None else None


def _past_text(part: Any, album: Album | None = None) -> str:
    """A record with a `text` among its fields is no text part, and keeps them all."""
    is_text = isinstance(part, str) or type_of(part) in _TEXT_TYPES
    if (is_text or (_is_part(part) and len(part) == 1)) and (text := _plain_text(part)) is not None:
        return text
    text = _rich_text(part, partial(_attach, album, None))
    return as_json(_without_media(part)) if text is None else text


def _rich_text(part: Any, attach: Attach) -> str | None:
    """None if its type is not one that we know."""
    require_shallow("a message's part", part)
    match part:
        case {"type": "document", "source": dict(source)}:
            body = _document_body(source, attach)
            return _lines(part.get("title"), part.get("context"), body)
        case {"type": "search_result", "content": content}:
            return _lines(part.get("title"), part.get("source"), _inner_text(content, attach))
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            decoded = _decode_text_file(file.get("file_data"))
            what = _IMAGE if str(file.get("file_data")).startswith("data:image/") else "a file"
            return _lines(file.get("filename"), attach(what, file) if decoded is None else decoded)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:  # MCP's
            return _lines(resource.get("uri"), text)
        case {"type": "resource", "resource": {"blob": _}} | {"type": "container_upload"}:
            return attach("a file", part)
        case {"type": "compaction"}:  # Anthropic's summary of earlier turns
            return _lines(part.get("content"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} can now be called."
    return None if (medium := _medium(part)) is None else _with_caption(medium, part, attach)


def _with_caption(what: str, part: Any, attach: Attach) -> str:
    return _lines(attach(what, part), part.get("text") if isinstance(part, dict) else None)


def _document_body(source: dict[str, Any], attach: Attach) -> str:
    match source:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "content", "content": content}:
            return _inner_text(content, attach)
    return attach("a PDF or another binary document", source)


def _inner_text(content: Any, attach: Attach) -> str:
    def read(part: Any) -> str:
        if (text := _plain_text(part)) is not None:
            return text
        return _with_caption(_medium(part) or "a part of another kind", part, attach)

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

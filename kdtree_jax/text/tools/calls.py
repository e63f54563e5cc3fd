"""Reads what a model wrote between a call's markers."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from kdtree_jax.text.tools.formats import CallFormat

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
# Models sometimes leave out the prefix, the count, or all but the count.
_CALL_ID = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+|^\d+)?", re.DOTALL)
_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_OBJECT_END = re.compile(r"\s*\}[\s;]*")


@dataclass(frozen=True)
class ToolCall:
    id: str  # unique, and of no meaning to the model
    name: str
    arguments: str  # a JSON object, as the model spelled it


def read_calls(form: CallFormat, fields: Sequence[str], declared: Sequence[str]) -> list[ToolCall]:
    """`fields` are the texts between markers. Anything malformed gives no call at all."""
    try:
        if form.arguments_key is None:
            found = [_read_id_and_arguments(fields, declared)]
        else:
            found = _read_objects("".join(fields), form.arguments_key)
    except (ValueError, RecursionError):
        return []
    for name, arguments in found:
        # Without markers, only the name tells a call from an answer in JSON.
        known = name in declared if form.optional_markers else TOOL_NAME.fullmatch(name)
        if not known or not _is_object(arguments):
            return []
    return [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in found]


def _read_id_and_arguments(fields: Sequence[str], declared: Sequence[str]) -> tuple[str, str]:
    call_id, arguments = fields
    match = _CALL_ID.fullmatch(call_id.strip())
    assert match is not None
    name = match["name"] or (declared[0] if len(declared) == 1 else "")
    return name, arguments.strip() or "{}"


def _read_objects(text: str, arguments_key: str) -> list[tuple[str, str]]:
    """Llama writes a second call after a semicolon, and at times the other family's key."""
    found = []
    position = 0
    while position < len(text):
        members, position = _read_members(text, position)
        members.pop("type", None)
        name = json.loads(members.pop("name", "null"))
        if not isinstance(name, str) or list(members) not in ([], [arguments_key], ["arguments"]):
            raise ValueError("not a call")
        arguments = next(iter(members.values()), "{}")
        found.append((name, json.loads(arguments) if arguments[0] == '"' else arguments))
    return found


def _read_members(text: str, start: int) -> tuple[dict[str, str], int]:
    """An object's values as they are spelled, so that the next prompt repeats the same tokens."""
    _DECODER.raw_decode(text, text.index("{", start))  # raises unless the whole object is valid
    members = {}
    position = start
    while key := _KEY.match(text, position):
        _, position = _DECODER.raw_decode(text, key.end())
        members[key[1]] = text[key.end() : position]
    if not (end := _OBJECT_END.match(text, position)):
        raise ValueError("not a call")
    return members, end.end()


def _is_object(text: str) -> bool:
    try:
        return isinstance(_DECODER.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)

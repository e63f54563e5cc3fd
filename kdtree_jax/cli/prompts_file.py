"""Reads a batch of prompts: JSON Lines, a JSON array, or plain text with one prompt a line."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from kdtree_jax.cli.prompts import decode_text, make_chat_request, make_request
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError
from kdtree_jax.fields import parse_json, read_file

SETTINGS = [field.name for field in fields(SamplingParams)]
_PROMPT_TYPES = {"prompt": str, "messages": list, "prompt_ids": list}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_LINE_END = re.compile(r"\r\n?|\n")  # str.splitlines also breaks at characters inside prompts


class Entry(NamedTuple):
    where: str
    id: Any
    kind: str  # a key of _PROMPT_TYPES
    prompt: Any
    params: SamplingParams

    def request(self, args: argparse.Namespace, config: EngineConfig) -> Request:
        with _blaming(self.where):
            make = make_chat_request if self.kind == "messages" else make_request
            return make(args, config, self.prompt, self.params)


def read(path: Path, defaults: SamplingParams) -> list[Entry]:
    """An entry's own settings replace `defaults`."""
    text = decode_text(read_file(path), str(path))
    lines = {
        f"{path}, line {n}": line for n, line in enumerate(_LINE_END.split(text), 1) if line.strip()
    }
    records: dict[str, Any]
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(text):
        records = {where: {"prompt": line} for where, line in lines.items()}
    elif text.lstrip().startswith("["):
        records = {
            f"{path}, item {n}": item for n, item in enumerate(parse_json(text, str(path)), 1)
        }
    else:
        records = {where: parse_json(line, where) for where, line in lines.items()}
    if not records:
        raise UserError(f"{path} holds no prompts")
    return [_entry(where, record, defaults) for where, record in records.items()]


def _entry(where: str, record: Any, defaults: SamplingParams) -> Entry:
    with _blaming(where):
        if not isinstance(record, dict):
            raise UserError('expected an object such as {"prompt": "..."}')
        given = {key: value for key, value in record.items() if value is not None}
        known = [*_PROMPT_TYPES, "id", *SETTINGS]
        if unknown := [key for key in given if key not in known]:
            raise UserError(f"unknown key {unknown[0]!r}; the keys are {', '.join(known)}")
        kinds = [key for key in _PROMPT_TYPES if key in given]
        if len(kinds) != 1:
            raise UserError(f"give exactly one of {', '.join(_PROMPT_TYPES)}")
        prompt, wanted = given[kinds[0]], _PROMPT_TYPES[kinds[0]]
        if not isinstance(prompt, wanted) or not prompt:
            raise UserError(
                f"{kinds[0]} must be a non-empty {'string' if wanted is str else 'list'}"
            )
        params = replace(defaults, **{k: _whole(given[k]) for k in SETTINGS if k in given})
        return Entry(where, given.get("id"), kinds[0], prompt, params)


def _whole(value: Any) -> Any:
    """Data frames write an integer column with gaps as 32.0. A larger float has lost digits."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

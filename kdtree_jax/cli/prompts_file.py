"""Reads a batch of prompts: JSON, a table, or plain text with one prompt a line."""

import re
from pathlib import Path
from typing import Any

from kdtree_jax.cli.prompts import decode_text
from kdtree_jax.cli.prompts_entry import SETTINGS, Entry, make_entry
from kdtree_jax.cli.prompts_table import DELIMITER_OF_SUFFIX, read_table, starts_with_a_header
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError
from kdtree_jax.fields import parse_json, read_file

__all__ = ["SETTINGS", "read"]

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# An object, an array of objects, or an array with an item on each line.
_JSON_START = re.compile(r'\s*(?:(?:\[\s*)?\{\s*"|\[ *\n)')
# Joining files leaves each one's byte-order mark at the start of a line.
_LINE_END = re.compile("(?:\r\n?|\n)\ufeff*")
_BETWEEN_PRETTY_OBJECTS = re.compile(r"(?<=\n\})\s*\n(?=\{)")


def read(path: Path, defaults: SamplingParams) -> list[Entry]:
    """An entry's own settings replace `defaults`."""
    text = _LINE_END.sub("\n", decode_text(read_file(path), str(path))).lstrip("\ufeff")
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        records = _read_json(path, text)
    elif suffix in DELIMITER_OF_SUFFIX:
        records = read_table(path, text)
    elif starts_with_a_header(text):
        raise UserError(
            f"{path} starts with a table's header; name it .csv or .tsv, or remove that"
        )
    else:
        records = {where: {"prompt": line} for where, line in _lines(path, text).items()}
    if not records:
        raise UserError(f"{path} holds no prompts")
    return [make_entry(where, record, defaults) for where, record in records.items()]


def _lines(path: Path, text: str) -> dict[str, str]:
    lines = enumerate(text.split("\n"), 1)  # splitlines also breaks at characters inside prompts
    return {f"{path}, line {number}": line for number, line in lines if line.strip()}


def _read_json(path: Path, text: str) -> dict[str, Any]:
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if first_line.startswith("["):
        items = enumerate(parse_json(text, str(path)), 1)
        return {f"{path}, item {number}": item for number, item in items}
    if not first_line.startswith("{") or first_line.endswith("}"):
        sources = _lines(path, text)
    elif len(objects := _BETWEEN_PRETTY_OBJECTS.split(text)) > 1:  # as jq prints JSON Lines
        sources = {f"{path}, object {number}": each for number, each in enumerate(objects, 1)}
    else:
        sources = {str(path): text}
    return {where: parse_json(source, where) for where, source in sources.items()}

"""Reads a CSV or TSV file of prompts into the records that JSON Lines would give."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kdtree_jax.cli.prompts_entry import KEYS, PROMPT_TYPES
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import parse_json

DELIMITER_OF_SUFFIX = {".csv": ",", ".tsv": "\t"}
_DELIMITERS = ",;\t|"  # spreadsheets use semicolons where the comma is the decimal mark
_NO_DELIMITER = "\0"  # which no text holds, so each row is one cell
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_HEADER_WITHIN = 20  # rows
_TEXT_COLUMNS = "prompt", "id", "regex", "guided_regex", "cache_salt"
_INTEGER_COLUMNS = (
    *("max_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed"),
    *("n", "num_return_sequences", "thinking_token_budget", "truncate_prompt_tokens"),
)
# Not 1.000, which may be a thousand, nor 1.23457E+11, which has lost digits.
_INTEGER = re.compile(r"-?\d+(\.00?)?")
_FRACTION_COLUMNS = (
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
# Not 1,200, which may be over a thousand.
_DECIMAL_COMMA = re.compile(r"-?(\d+,\d\d?|0,\d+)")


class _Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end


def read_table(path: Path, text: str) -> dict[str, Any]:
    """Each row's record, under the words that locate it."""
    usual = DELIMITER_OF_SUFFIX[path.suffix.lower()]
    if hint := _EXCEL_HINT.match(text):
        usual = hint[1]
        text = text[hint.end() - 1 :]
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        if header := _find_header(text, delimiter):
            one_column = delimiter not in text.split("\n", header.line)[header.line - 1]
            return _records(path, text, _NO_DELIMITER if one_column else delimiter, header)
    first = next(_rows(text, usual), None)
    if first is None:
        return {}
    # With one column too: nothing tells a column's title from a prompt.
    raise UserError(
        f"{path} has no column named prompt, and line {first.line} holds {quote(first.cells)}; "
        "name the column prompt, or use a .txt file for one prompt a line"
    )


def starts_with_a_header(text: str) -> bool:
    """Whether the first line names columns, of which one holds prompts."""
    first_line = text.lstrip().partition("\n")[0]
    if first_line.strip(' \t",;').lower() in ("prompt", "prompts"):
        return True
    headers = (_find_header(first_line, delimiter) for delimiter in _DELIMITERS)
    # A sentence such as "Prompt, then answer" has a space after its comma.
    return any(each and len(each.cells) > 1 and each.cells[1][:1] != " " for each in headers)


def _rows(text: str, delimiter: str, **options: Any) -> Iterator[_Row]:
    # The default refuses a cell of more than 131,072 characters, and prompts are longer.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **options)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: its quotes do not pair up ({error})") from None


def _find_header(text: str, delimiter: str) -> _Row | None:
    for _, row in zip(range(_HEADER_WITHIN), _rows(text, delimiter), strict=False):
        if any(cell.strip(' \xa0\t"').lower() in PROMPT_TYPES for cell in row.cells):
            return row
    return None


def _records(path: Path, text: str, delimiter: str, header: _Row) -> dict[str, Any]:
    padded = len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:])
    try:
        rows = list(_rows(text, delimiter, strict=True, skipinitialspace=padded))
    except csv.Error as error:
        raise UserError(f"{path}, {error}") from None
    header = next((row for row in rows if row.line == header.line), header)
    names = [_column_name(cell, number) for number, cell in enumerate(header.cells, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {quote(repeated[0])}")
    records = {}
    for line, cells in rows:
        where = f"{path}, line {line}"
        if line == header.line or (cells == header.cells and len(names) > 1):  # of a joined file
            continue
        if cells == header.cells:
            raise UserError(f"{where} repeats the header; remove it, or add an id column")
        if line < header.line and len(cells) == 1 < len(names):
            warnings.warn(f"{where} is above the header, so it is no prompt", stacklevel=2)
            continue
        if line < header.line:
            raise UserError(f"{where} is above the header, which is on line {header.line}")
        if len(cells) > len(names):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}; "
                f"put a cell that holds {quote(delimiter)} in double quotes"
            )
        cells += [""] * (len(names) - len(cells))
        pairs = zip(names, cells, strict=True)
        records[where] = {name: _value(name, cell, where) for name, cell in pairs}
        if all(records[where].get(name) is None for name in PROMPT_TYPES):
            raise UserError(f"{where} has no prompt: its cell is empty")
    return records


def _column_name(cell: str, number: int) -> str:
    as_key = "_".join(cell.lower().split())
    return as_key if as_key in KEYS else cell.strip() or f"column {number}"


def _value(name: str, cell: str, where: str) -> Any:
    """A cell that cannot be read stays text, and the setting's own check then quotes it."""
    if name not in KEYS:
        return cell
    if name in _TEXT_COLUMNS or (name == "stop" and not re.match(r"""\[\s*["'\]]""", cell)):
        return cell or None
    if not (cell := cell.strip()):
        return None
    if name in _INTEGER_COLUMNS:
        return int(cell.partition(".")[0]) if _INTEGER.fullmatch(cell[:100]) else cell
    if name in _FRACTION_COLUMNS and _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    if cell[0] in "[{":
        return parse_json(cell, f"{where}: {name}")
    with suppress(ValueError):
        return float(cell)
    return {"true": True, "false": False}.get(cell.lower(), cell)

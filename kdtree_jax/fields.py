"""Typed access to JSON configuration files, with errors that name the file and the key."""

import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kdtree_jax.errors import UserError, quote

_REQUIRED: Any = object()
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the real file; run `git lfs pull`")


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(path, data)
    return data


def parse_json(data: bytes | str, where: str, parse_int: Callable[[str], int] = int) -> Any:
    """Bytes may be UTF-8, with or without a byte-order mark, or UTF-16."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise UserError(f"{where} gives {key} twice, with different values")
        return values

    try:
        return json.loads(data, object_pairs_hook=unambiguous, parse_int=parse_int)
    except (ValueError, RecursionError) as error:
        if isinstance(error, UserError):
            raise
        problem = str(error)
        if isinstance(error, json.JSONDecodeError) and "\n" not in error.doc.rstrip():
            problem = f"{error.msg} at column {error.colno}"  # `where` may give the line
        raise UserError(f"{where} is not valid JSON: {problem}") from None


class Fields:
    """A JSON object. A null counts as absent, and a key without a default is required."""

    def __init__(self, values: Mapping[str, Any], file: str, prefix: str = "") -> None:
        self.values = values
        self.file = file
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Fields":
        if optional and not path.exists():
            return cls({}, str(path))
        values = parse_json(read_file(path), str(path))
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.file}: {self._prefix}{key} {problem}")

    def integer(self, key: str, default: Any = _REQUIRED, *, low: int = 1) -> int:
        value = self._get(key, default, f"an integer of at least {low}", lambda v: _is_int(v, low))
        return int(value) if key in self else value

    def number(self, key: str, default: Any = _REQUIRED, *, zero_ok: bool = False) -> float:
        def valid(value: Any) -> bool:
            is_number = type(value) in (int, float)
            return is_number and 0 <= value < math.inf and (zero_ok or value != 0)

        return self._get(key, default, "a positive number", valid)

    def boolean(self, key: str, default: Any = _REQUIRED) -> bool:
        return self._get(key, default, "true or false", lambda value: type(value) is bool)

    def string(self, key: str, default: Any = _REQUIRED) -> str:
        return self._get(key, default, "a string", lambda value: type(value) is str)

    def integers(self, key: str, default: Any = _REQUIRED) -> tuple[int, ...]:
        """A list of non-negative integers, or one alone."""

        def valid(value: Any) -> bool:
            return all(_is_int(item, 0) for item in (value if type(value) is list else [value]))

        value = self._get(key, default, "a non-negative integer or a list of them", valid)
        return tuple(map(int, value if isinstance(value, list | tuple) else [value]))

    def strings(self, key: str, default: Any = _REQUIRED) -> tuple[str, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is str for item in value)

        return tuple(self._get(key, default, "a list of strings", valid))

    def section(self, key: str, default: Any = _REQUIRED) -> "Fields":
        values = self._get(key, default, "an object", lambda value: type(value) is dict)
        return Fields(values, self.file, f"{self._prefix}{key}.")

    def sections(self, key: str, default: Any = _REQUIRED) -> list["Fields"]:
        return list(self.each_section(key, default))

    def each_section(self, key: str, default: Any = _REQUIRED) -> Iterator["Fields"]:
        """One at a time, so that a huge list costs nothing past its first bad item."""
        items = self._get(key, default, "a list of objects", lambda value: type(value) is list)
        for index, values in enumerate(items):
            if type(values) is not dict:
                raise self.error(key, f"must be a list of objects; item {index} is {quote(values)}")
            yield Fields(values, self.file, f"{self._prefix}{key}[{index}].")

    def only(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the maths in a way that is not implemented."""
        if key in self and self.values[key] != supported:
            found = json.dumps(self.values[key])
            wanted = json.dumps(supported)
            raise self.error(key, f"is {found}, and only {wanted} is supported")

    def _get(self, key: str, default: Any, wanted: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise self.error(key, f"is missing; it must be {wanted}")
            return default
        if not valid(value := self.values[key]):
            raise self.error(key, f"must be {wanted}, got {reprlib.repr(value)}")
        return value


def _is_int(value: Any, low: int) -> bool:
    """A script that stretches the context by a factor writes 131072.0."""
    return (type(value) is int or (type(value) is float and value.is_integer())) and value >= low

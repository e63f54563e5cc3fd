"""Tells a user's text from a template's own in a rendered prompt, without blinding the template.

In a user's text, each character that can open a control string is swapped for a stand-in. So every
control string in the prompt is the template's. But templates also search a user's text, as Qwen3's
does for `</think>`. Their comparisons and string methods therefore look at the real characters, and
hand back pieces that are still in disguise.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

_FIRST_STAND_IN = 0xD800  # surrogates, which no valid text holds
_NOT_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]+")
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index", "rindex", "count"}


class Disguise:
    def __init__(self, control_strings: Iterable[str]) -> None:
        openers = sorted({name[0] for name in control_strings})
        self._swaps = [(real, chr(_FIRST_STAND_IN + index)) for index, real in enumerate(openers)]

    def hide(self, value: Any) -> Any:
        return _map_strings(self._hide, value)

    def reveal(self, value: Any) -> Any:
        return _map_strings(self._reveal, value)

    def call_method(self, text: str, name: str, *args: Any, **kwargs: Any) -> Any:
        """`text.name(*args)`, decided by the real characters. A swap moves none of them."""
        real = self._reveal(text)
        if name == "replace" and args[0]:
            return args[1].join(self.call_method(text, "split", args[0], *args[2:]))
        if not args or args[0] is None:  # white space is never in disguise
            return getattr(text, name)(*args, **kwargs)

        def on_the_real_text(method: str) -> Any:
            return getattr(real, method)(*self.reveal(args), **kwargs)

        if name in _SEARCHES:
            return on_the_real_text(name)
        if name in ("split", "rsplit"):
            return _cut_like(text, on_the_real_text(name), gap=len(args[0]))
        if name in ("partition", "rpartition"):
            return tuple(_cut_like(text, on_the_real_text(name), gap=0))
        if name in ("rstrip", "removesuffix"):
            return text[: len(on_the_real_text(name))]
        if name in ("lstrip", "removeprefix"):
            return text[len(text) - len(on_the_real_text(name)) :]
        if name == "strip":
            return self.call_method(self.call_method(text, "lstrip", *args), "rstrip", *args)
        return getattr(text, name)(*args, **kwargs)

    def _hide(self, text: str) -> str:
        for real, stand_in in self._swaps:
            text = text.replace(real, stand_in)
        return text

    def _reveal(self, text: str) -> str:
        for real, stand_in in self._swaps:
            text = text.replace(stand_in, real)
        return text


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Transformers' `tojson`. It never escapes a stand-in, which could then not be swapped back."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _cut_like(text: str, pieces: Iterable[str], gap: int) -> list[str]:
    cut = []
    start = 0
    for piece in pieces:
        cut.append(text[start : start + len(piece)])
        start += len(piece) + gap
    return cut


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(change, k): _map_strings(change, item) for k, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_strings(change, item) for item in value)
    return value

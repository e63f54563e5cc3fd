"""Writes a family's tool calls as Lark rules."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from kdtree_jax.errors import UserError, quote, require_bool
from kdtree_jax.text.grammar.job import SchemaRule
from kdtree_jax.text.grammar.tool_choice import CallRules
from kdtree_jax.text.tokenizer import Tokenizer
from kdtree_jax.text.tools.formats import Marker, Part, Slot

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/\s*/"


class CallWriter:
    def __init__(self, tokenizer: Tokenizer, rules: CallRules) -> None:
        self._special_ids = tokenizer.special_ids
        self._form = tokenizer.require_call_format()
        self._rules = rules

    def calls(self, *, marked: bool = False) -> list[str]:
        """Defines `calls`, all those of a turn. With `marked`, an optional marker must come."""
        form = self._form
        functions = self._rules.functions
        calls = "call"
        if self._rules.several and not form.whole_turn:
            calls = f"call ({json.dumps(form.separator)}? call)*" if form.separator else "call+"
        if form.section:
            calls = f"{self._token(form.section[0])} {calls} {self._token(form.section[1])}"
        if form.optional_markers:  # the closing one is a stop token
            calls = f"{self._token(form.optional_markers[0])}{'' if marked else '?'} {calls}"
        each_call = [
            self._call(index, function["name"]) for index, function in enumerate(functions)
        ]
        return [
            f"calls: {calls}",
            f"call: {' | '.join(option for option, _ in each_call)}",
            *(terminal for _, terminals in each_call for terminal in terminals),
        ]

    def text_that_is_no_call(self) -> str:
        """For a family whose calls need no marker: any text that its parser leaves as text."""
        names = " | ".join(json.dumps(f'"{each["name"]}"') for each in self._rules.functions)
        by_name = f'"\\"name\\"" {_SPACE} ":" {_SPACE} ({names})'
        by_type = f'"\\"type\\"" {_SPACE} ":" {_SPACE} "\\"function\\""'
        return f'{_ANY_TEXT} & ~({_SPACE} "{{" {_SPACE} ({by_name} | {by_type}) {_ANY_TEXT})'

    def _call(self, index: int, name: str) -> tuple[str, list[str]]:
        """An option of the rule `call`, and the terminals that it needs.

        Each run of text is one terminal, since the lexer never backs out of a longer one.
        """
        symbols: list[str] = []
        terminals = []
        for is_text, parts in groupby(self._form.call, _is_text):
            if is_text:
                symbols.append(f"TEXT_{index}_{len(symbols)}")
                terminals.append(f"{symbols[-1]}: {' '.join(self._text(p, name) for p in parts)}")
                continue
            for part in parts:
                symbols.append(
                    self._token(part) if isinstance(part, Marker) else f"arguments_{index}"
                )
        return " ".join(symbols), terminals

    def _text(self, part: Part, name: str) -> str:
        if part is Slot.INDEX:
            return "/[0-9]{1,6}/"
        if not isinstance(part, str):
            return json.dumps(name, ensure_ascii=False)
        return ' " "? '.join(json.dumps(word) for word in part.split(" ") if word) + (
            ' " "?' if part.endswith(" ") else ""
        )

    def _token(self, marker: Marker) -> str:
        return f"<[{self._special_ids[marker.name]}]>"


def argument_rules(rules: CallRules) -> list[SchemaRule]:
    """Those that `CallWriter.calls` refers to."""
    return [_arguments(index, function) for index, function in enumerate(rules.functions)]


def _arguments(index: int, function: Mapping[str, Any]) -> SchemaRule:
    strict = require_bool("a tool's strict", function.get("strict", False))
    label = f"the {'strict ' if strict else ''}tool {quote(function['name'])}"
    schema = function.get("parameters", _NO_ARGUMENTS)
    kind = schema.get("type") or "object"
    if "object" not in [str(name).lower() for name in (kind if isinstance(kind, list) else [kind])]:
        if strict:
            raise UserError(f"{label} needs the type object for its parameters, got {quote(kind)}")
        schema = {**schema, "type": "object"}
    return SchemaRule(f"arguments_{index}", schema, label, strict, kind="object")


def _is_text(part: Part) -> bool:
    return not isinstance(part, Marker) and part is not Slot.ARGUMENTS

"""Writes a family's tool calls as Lark rules."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from kdtree_jax.errors import UserError, quote, require_bool
from kdtree_jax.text.grammar import schemas
from kdtree_jax.text.grammar.tool_choice import CallRules
from kdtree_jax.text.tokenizer import Tokenizer
from kdtree_jax.text.tools.declarations import tool_variables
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
        lines = [
            f"calls: {calls}",
            f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}",
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        as_typescript = "tools_ts_str" in tool_variables(tools, form)
        for index, function in enumerate(functions):
            lines += self._call(index, function["name"])
            lines.append(f"arguments_{index}: {self._arguments(function, as_typescript)}")
        return lines

    def text_that_is_no_call(self) -> str:
        """For a family whose calls need no marker: any text that its parser leaves as text."""
        names = " | ".join(json.dumps(f'"{each["name"]}"') for each in self._rules.functions)
        by_name = f'"\\"name\\"" {_SPACE} ":" {_SPACE} ({names})'
        by_type = f'"\\"type\\"" {_SPACE} ":" {_SPACE} "\\"function\\""'
        return f'{_ANY_TEXT} & ~({_SPACE} "{{" {_SPACE} ({by_name} | {by_type}) {_ANY_TEXT})'

    def _call(self, index: int, name: str) -> list[str]:
        """Each run of text is one terminal, since the lexer never backs out of a longer one."""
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
        return [f"call_{index}: {' '.join(symbols)}", *terminals]

    def _text(self, part: Part, name: str) -> str:
        if part is Slot.INDEX:
            return "/[0-9]{1,6}/"
        if not isinstance(part, str):
            return json.dumps(name, ensure_ascii=False)
        return ' " "? '.join(json.dumps(word) for word in part.split(" ") if word) + (
            ' " "?' if part.endswith(" ") else ""
        )

    def _arguments(self, function: Mapping[str, Any], as_typescript: bool) -> str:
        label = f"the strict tool {quote(function['name'])}"
        strict = require_bool("a tool's strict", function.get("strict", False))
        schema = function.get("parameters", _NO_ARGUMENTS)
        kind = schema.get("type", "object")
        if strict and "object" not in (kind if isinstance(kind, list) else [kind]):
            raise UserError(f"{label} needs the type object for its parameters, got {quote(kind)}")
        schema = {**schema, "type": "object"}
        if self._form.typescript:
            schema = schemas.in_shown_order(schema, required_first=as_typescript)
        return schemas.strict_rule(schema, label) if strict else schemas.lenient_rule(schema)

    def _token(self, marker: Marker) -> str:
        return f"<[{self._special_ids[marker.name]}]>"


def _is_text(part: Part) -> bool:
    return not isinstance(part, Marker) and part is not Slot.ARGUMENTS

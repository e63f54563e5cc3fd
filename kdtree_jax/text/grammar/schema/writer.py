"""Writes the values of schemas as the rules of one grammar."""

import json
from collections import Counter
from itertools import takewhile
from typing import Any

from kdtree_jax.text.grammar.schema import numbers, strings
from kdtree_jax.text.grammar.schema.lark import Lark, either, repeated
from kdtree_jax.text.grammar.schema.objects import Member, Members, object_body
from kdtree_jax.text.grammar.schema.shapes import Array, Constants, Number, Object, Text, Value
from kdtree_jax.text.grammar.schema.values import Values


class Writer:
    """Throughout, `alone` says that no other alternative of the grammar shares the value."""

    def __init__(self, lark: Lark) -> None:
        self.counts_characters = False  # whether it has written a counted string
        self._lark = lark
        self._symbols: dict[tuple[Value, bool], str] = {}
        self._containers: dict[tuple[Array | Object, bool], str] = {}
        self._waiting: list[tuple[Array | Object, bool]] = []

    def write(self, values: Values, *, alone: bool) -> str:
        """Returns the symbol for the root."""
        root = self._value(values, values.root, alone)
        while self._waiting:
            shape, alone = self._waiting.pop()
            if isinstance(shape, Array):
                body = self._array(values, shape, alone)
            else:
                body = self._object(values, shape, alone)
            self._lark.define(self._containers[shape, alone], body)
        return root

    def _value(self, values: Values, value: Value, alone: bool) -> str:
        if (value, alone) not in self._symbols:
            shapes = values.shapes(value)
            kinds = Counter(shape.kind for shape in shapes)
            options = [
                self._shape(shape, alone and kinds[shape.kind] == 1)
                for shape in shapes
                if not isinstance(shape, Constants)
            ]
            listed = (shape.values for shape in shapes if isinstance(shape, Constants))
            if constants := [constant for some in listed for constant in some]:
                options.append(self._constants(constants))
            self._symbols[value, alone] = self._lark.rule(either(options))
        return self._symbols[value, alone]

    def _shape(self, shape: Text | Number | Array | Object, alone: bool) -> str:
        if isinstance(shape, Number):
            return numbers.number_symbol(self._lark, shape)
        if isinstance(shape, Text):
            if alone and shape.max_length is not None and not shape.patterns:
                self.counts_characters = True
                return strings.counted_string(self._lark, shape.min_length, shape.max_length)
            return strings.text_terminal(self._lark, shape)
        if (shape, alone) not in self._containers:
            self._containers[shape, alone] = self._lark.reserve()
            self._waiting.append((shape, alone))
        return self._containers[shape, alone]

    def _constants(self, constants: list[Any]) -> str:
        options = []
        if texts := [each for each in constants if isinstance(each, str)]:
            options.append(strings.fixed_texts(self._lark, texts))
        for constant in constants:
            if constant is None or isinstance(constant, bool):
                options.append(f'"{json.dumps(constant)}"')
            elif not isinstance(constant, str):
                options += (f'"{spelling}"' for spelling in numbers.fixed_number(constant))
        return self._lark.terminal(either(options))

    def _array(self, values: Values, shape: Array, alone: bool) -> str:
        listed = list(takewhile(values.is_possible, shape.first_items[: shape.most]))
        most = shape.most
        if len(listed) < len(shape.first_items) or not values.is_possible(shape.later_items):
            most = len(listed)
        options = [] if shape.fewest else ['OPEN_ARRAY "]"']
        if most == 0:
            return either(options)
        first, *others = (
            self._value(values, item, alone) for item in listed or [shape.later_items]
        )
        written = 1 + len(others)
        rest = ""
        if most != written:
            item = f"(COMMA {self._value(values, shape.later_items, alone)})"
            rest = repeated(item, max(shape.fewest - written, 0), most and most - written)
        for index in reversed(range(1, written)):
            rest = f"COMMA {others[index - 1]} {rest}"
            if index >= shape.fewest:
                rest = f"{self._lark.rule(rest)}?"
        return either([*options, f"OPEN_ARRAY {first} {rest} CLOSE_ARRAY"])

    def _object(self, values: Values, shape: Object, alone: bool) -> str:
        required: list[Member] = []
        optional: list[Member] = []
        for key, value in shape.properties.items():
            if values.is_possible(value):
                member = Member(
                    strings.fixed_texts(self._lark, [key]), self._value(values, value, alone)
                )
                (required if key in shape.required else optional).append(member)
        others = [
            Member(strings.text_terminal(self._lark, keys), self._value(values, value, alone))
            for keys, value in shape.others
            if values.is_possible(value)
        ]
        members = Members(required, optional, others, shape.fewest, shape.most)
        return object_body(self._lark, members)

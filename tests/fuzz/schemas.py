"""Fuzzes tool declarations and schemas with atheris. It is no part of the test suite.

    python -m tests.fuzz.schemas -max_total_time=120 -timeout=10 -rss_limit_mb=2048

Bad input may only be refused, a tool that is not strict not even that, and no grammar may lead
into a place where no byte can follow.
"""

import json
import math
import random
import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["kdtree_jax.text.grammar", "kdtree_jax.text.tools"]):
    from kdtree_jax.errors import UserError
    from kdtree_jax.text.grammar.calls import argument_rules
    from kdtree_jax.text.grammar.job import Job, write
    from kdtree_jax.text.grammar.response_format import schema_of
    from kdtree_jax.text.grammar.tool_choice import call_rules
    from kdtree_jax.text.tools.declarations import check_tools, tool_variables
    from kdtree_jax.text.tools.formats import KIMI
    from tests.support.json_grammars import JsonGrammar

NAMES = ["a", "b", "", "é", "\ud83d", '"', "^a", "b$", "type"]
TYPES = ["object", "array", "string", "number", "integer", "null", "boolean"]
NUMBERS = [0, 1, 2, 3, -1, 63, 64, 65, 2**24, 2**63, 10**50, 10**400, 0.1, 2.5, 1e-7, 5e-324]
NUMBERS += [sys.float_info.max, -sys.float_info.max, math.inf, math.nan]
ADDRESSES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#a", "a", "http://["]
REGEX_PARTS = [*"ab.^$|()[]*+?-{},019\\/é\n", "(?=", "(?!", "(?i)", "[^", r"\d", r"\W", r"\p{L}"]
REGEX_PARTS += [r"\u", r"\x{", "d83d", "{2,}", "[:alpha:]", "(?<a>"]


class Input:
    def __init__(self, data):
        self._data = atheris.FuzzedDataProvider(data)
        self._makers = list(self._each_maker())

    def pick(self, choices):
        return self._data.PickValueInList(choices)

    def some(self, make, most=3):
        return [make() for _ in range(self._data.ConsumeIntInRange(0, most))]

    def regex(self):
        return "".join(self.some(lambda: self.pick(REGEX_PARTS), 8))

    def junk(self):
        match self.pick([0, 1, 2]):
            case 0:
                return self.pick([None, True, False, *NAMES, *NUMBERS])
            case 1:
                return self.some(self.junk, 2)
        return dict(self.some(lambda: (self.pick(NAMES), self.junk()), 2))

    def schema(self):
        schema = {}
        for keyword, make in self.some(lambda: self.pick(self._makers), 4):
            schema[keyword] = self.junk() if self.pick([0] * 7 + [1]) else make()
        return schema

    def _each_maker(self):
        def by_name():
            return dict(self.some(lambda: (self.pick(NAMES), self.schema())))

        makers = {
            "type": lambda: self.pick(TYPES),
            "$ref $id $anchor": lambda: self.pick(ADDRESSES),
            "properties patternProperties $defs dependentSchemas": by_name,
            "items additionalProperties propertyNames not if then contains": self.schema,
            "unevaluatedProperties additionalItems": self.schema,
            "anyOf oneOf allOf prefixItems": lambda: self.some(self.schema),
            "required": lambda: self.some(lambda: self.pick(NAMES)),
            "enum": lambda: self.some(self.junk),
            "const default description nullable uniqueItems": self.junk,
            "pattern": self.regex,
            "format": lambda: self.pick(["date", "uri", "email", "other"]),
            "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength "
            "minItems maxItems minProperties maxProperties": lambda: self.pick(NUMBERS),
        }
        for keywords, make in makers.items():
            yield from ((keyword, make) for keyword in keywords.split())


def check(data):
    source = Input(data)
    regex, schema = source.regex(), source.schema()
    try:
        check_schema(json.loads(json.dumps(schema)))
        with suppress(UserError):
            write(Job("start: content", regex=regex))
    except Exception:
        print(ascii(regex), json.dumps(schema))
        raise


def check_schema(schema):
    with suppress(UserError):
        schema_of({"type": "json_schema", "json_schema": schema})
    with suppress(UserError):
        JsonGrammar(schema).babble(random.Random(0), 40)
    tools = check_tools([{"name": "f", "parameters": schema}])
    tool_variables(tools, KIMI)
    [rule] = argument_rules(call_rules(tools, None, None))
    JsonGrammar(rule.schema, strict=False, kind=rule.kind).babble(random.Random(0), 40)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()

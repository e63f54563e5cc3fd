"""What single schemas accept, and what is refused or loosened. No tokenizer is needed."""

import ipaddress
import json
import random
from itertools import permutations

import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar.limits import MAX_ALTERNATIVES, MAX_PROPERTIES
from kdtree_jax.text.grammar.response_format import schema_of
from kdtree_jax.text.tools.declarations import check_tools, tool_variables
from kdtree_jax.text.tools.formats import KIMI
from tests.support.json_grammars import JsonGrammar


def closed(required=(), **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)}


def test_the_order_of_keys_neither_drops_an_argument_nor_picks_a_branch():
    copy = closed(["to", "op"], to={"type": "string"}, path={}, op={"const": "copy"})
    delete = closed(["op"], op={"const": "delete"}, path={})
    steps = {"items": {"oneOf": [{"$ref": "#/$defs/copy"}, {"$ref": "#/$defs/delete"}]}}
    grammar = JsonGrammar(closed(steps=steps) | {"$defs": {"copy": copy, "delete": delete}})
    for members in permutations([("op", "copy"), ("path", "a"), ("to", "b")]):
        assert grammar.accepts({"steps": [dict(members)]})
        assert not grammar.accepts({"steps": [dict(members) | {"op": "delete"}]})
    assert not grammar.accepts_text('{"steps": [{"op": "delete", "path": 1, "path": 2}]}')


@pytest.mark.parametrize(("required", "optional"), [(64, 0), (3, 100), (150, 5)])
def test_a_wide_object_has_its_required_keys_in_groups_of_64(required, optional):
    names = [f"k{index}" for index in range(required + optional)]
    grammar = JsonGrammar(closed(names[:required], **{name: {"const": 0} for name in names}))
    groups = [names[start : min(start + 64, required)] for start in range(0, required, 64)]
    order = names[required:][::-1] + [name for group in groups for name in reversed(group)]
    assert grammar.accepts(dict.fromkeys(order, 0)) and grammar.accepts(dict.fromkeys(names, 0))
    for missing in names[0], names[required - 1]:
        assert not grammar.accepts({name: 0 for name in order if name != missing})


def test_a_wide_object_counts_its_other_keys_across_the_groups():
    names = [f"k{index}" for index in range(100)]
    grammar = JsonGrammar({"required": names, "minProperties": 101, "maxProperties": 102})
    orders = names, ["a", *names], ["a", *names, "b"], ["a", "b", *names, "c"]
    assert [grammar.accepts(dict.fromkeys(keys)) for keys in orders] == [False, True, True, False]


def test_a_long_run_of_unlisted_keys_stays_within_the_parsers_limits():
    value = {f"k{index}": 0 for index in range(6000)} | {"id": 1}
    assert JsonGrammar({"required": ["id"]}).accepts(value)


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
# A schema, JSON that it accepts, and JSON that it does not.
CASES = [
    ({"type": "integer", "minimum": 1, "nullable": True}, ["null", "3"], ["0", "1.5"]),
    ({"enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
    (
        {"type": "number", "minimum": 0, "maximum": 1},
        ["1e-05", "25E-2", "1.0e+0"],
        ["1e1", "-1e-3"],
    ),
    ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["1e-300"], ["1e-400", "0." + "9" * 20]),
    ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, ["2"], ["1"]),
    ({"type": "number", "multipleOf": 0.25, "maximum": 2}, ["1.75", "-3"], ["0.3", "2.25"]),
    ({"enum": [1, 2.0, 1e-5]}, ["1", "2", "2.0", "0.00001", "1e-05", "1e-5"], ["true", "3"]),
    ({"type": "string"}, [r'"\/\b\u0041\ud83d\uDE00"', '"\x7f"'], [r'"\ud83d"', r'"\x"', '"\n"']),
    ({"maxLength": 2}, [json.dumps("你😀"), r'"\/\/"'], [json.dumps("你😀!")]),
    ({"minLength": 63, "maxLength": 200}, [f'"{"é" * n}"' for n in (63, 64, 128, 200)], ['"é"']),
    ({"enum": ["Köln", "a/<"]}, [r'"K\u00F6ln"', r'"a\/\u003c"'], [r'"K\u00f7ln"']),
    ({"properties": {"a": False}}, ['{"b": 1}'], ['{"a": 1}', r'{"\u0061": 1}']),
    ({"pattern": r"^\p{Lu}(?i:é)[[:digit:]]$"}, [r'"\u0416É1"'], ['"жé1"']),
    ({"pattern": "^(a$|b)$"}, ['"a"', '"b"'], ['"bb"']),
    ({"format": "email", "pattern": ZOD_EMAIL}, ['"a.b@c.org"'], ['"a..b@c.org"', '"a@c"']),
    ({"format": "uri"}, [r'"https:\/\/u@a.b:1/c?d=%20#e"', '"urn:a:b"'], ['"/a"', '"a:b c"']),
    ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"1900-02-29"', '"2025-04-31"']),
    ({"format": "date-time"}, ['"2025-12-31T23:59:59.5+01:00"'], ['"2025-12-31T23:59:59"']),
    ({"format": "duration"}, ['"P1Y2DT3S"', '"P2W"'], ['"P"', '"P1DT"']),
    ({"format": "uuid"}, ['"01234567-89ab-cdef-0123-456789ABCDEF"'], ['"01234567"']),
    ({"const": {"a": [1], "b": {}}}, ['{"b": {}, "a": [1]}'], ['{"a": [1]}', '{"a": [], "b": {}}']),
    ({"items": [{"const": 1}], "additionalItems": False}, ["[1]", "[]"], ["[2]", "[1, 1]"]),
    ({"properties": {"a": {}}, "unevaluatedProperties": False}, ['{"a": 1}'], ['{"b": 1}']),
    ({"anyOf": [{"not": {}}, {"type": "STRING"}]}, ['""'], ["1"]),
    ({"$defs": {"a/b c": {"const": 1}}, "$ref": "#/$defs/a~1b%20c"}, ["1"], ["2"]),
    ({"$defs": {"a": {"$anchor": "one", "const": 1}}, "$ref": "#one"}, ["1"], ["2"]),
    ({"$id": "x/r", "$defs": {"a": {"$id": "one", "const": 1}}, "$ref": "one"}, ["1"], ["2"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_a_schema_accepts_what_it_should(schema, good, bad):
    assert list(filter(JsonGrammar(schema).accepts_text, good + bad)) == good


def test_addresses_are_those_of_the_standard_library():
    grammar = JsonGrammar({"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    for seed in range(30):
        ipaddress.ip_address(json.loads(grammar.babble(random.Random(seed))))
    assert all(
        map(grammar.accepts, ["::", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8", "0.9.99.255"])
    )


HARMLESS = [
    {"propertyNames": {"type": "string"}},
    {"uniqueItems": False},
    {"uniqueItems": True, "type": "object"},
    {"format": "path"},
    {"unevaluatedProperties": {}, "allOf": [{}]},
    {"dependentRequired": {}, "dependencies": {"a": []}},
    {"if": {"required": ["a"]}},
    {"then": False, "minContains": 1, "deprecated": True, "x-guidance": 1, "$schema": "draft"},
    {"required": None, "items": None, "properties": []},
    {"maxItems": 2**63, "maximum": float("inf"), "nullable": False, "required": False},
    {"$id": "http://[", "$defs": {"unused": {"not": {"type": 3}}}},
]


@pytest.mark.parametrize("schema", HARMLESS)
def test_a_keyword_that_rules_nothing_out_is_served(schema):
    assert JsonGrammar(schema).accepts({"a": [1, 1]})


def nested_unions(count):
    inner = {"$ref": "#/properties/hard"}
    return {"anyOf": [{"items": inner, "maxItems": 9 + index} for index in range(count)]}


UNENFORCEABLE = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("not", {"not": {"type": "null"}}),
    ("if", {"if": {"type": "null"}, "then": False}),
    ("pattern", {"pattern": r"(?<=a)\b"}),
    ("pattern", {"pattern": "(a"}),
    ("pattern", {"pattern": "(" * 999 + ")" * 999}),
    ("patternProperties", {"patternProperties": {"(": {}}, "additionalProperties": False}),
    ("patternProperties", {"patternProperties": {f"^{index}$": {} for index in range(2000)}}),
    ("properties", {"properties": "a", "additionalProperties": False}),
    ("properties", {"required": [f"p{index}" for index in range(MAX_PROPERTIES + 1)]}),
    ("required", {"required": True}),
    ("type", {"type": "dict"}),
    ("minimum", {"minimum": "one"}),
    ("multipleOf", {"multipleOf": 1e-300}),
    ("multipleOf", {"multipleOf": 2**24}),  # llguidance would take minutes
    ("a subschema", "string"),
    (r"\$ref", {"$ref": "#/$defs/missing"}),
    (r"\$ref", {"$ref": "#/properties/hard"}),
    ("allOf", {"allOf": [{"anyOf": [{"maxItems": n} for n in range(65)]} for _ in "ab"]}),
    ("anyOf", {"anyOf": [{"maxItems": index} for index in range(MAX_ALTERNATIVES + 1)]}),
    ("anyOf", nested_unions(65)),
]


@pytest.mark.parametrize(("keyword", "hard"), UNENFORCEABLE)
def test_a_spot_that_cannot_be_enforced_is_named_or_alone_left_out(keyword, hard):
    schema = closed(["hard", "easy"], hard=hard, easy={"type": "integer"})
    with pytest.raises(UserError, match=f"cannot be enforced: {keyword} at #/properties/hard"):
        JsonGrammar(schema)
    loose = JsonGrammar(schema, strict=False)
    assert loose.accepts({"hard": [], "easy": 1}) and loose.left_out
    for wrong in {"hard": [], "easy": "1"}, {"hard": []}, {"hard": [], "easy": 1, "z": 7}:
        assert not loose.accepts(wrong)


def test_a_spots_other_keywords_still_hold():
    hard = {"type": "object", "patternProperties": {"(": {}}, "additionalProperties": False}
    loose = JsonGrammar(hard | {"maxProperties": 1}, strict=False)
    assert loose.accepts({"a": 1}) and not loose.accepts({"a": 1, "b": 1}) and not loose.accepts(1)


def test_a_one_of_whose_options_overlap_is_refused_or_counts_as_any_of():
    schema = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object"}
    with pytest.raises(UserError, match="oneOf at #: a value may fit two"):
        JsonGrammar(schema)
    loose = JsonGrammar(schema, strict=False)
    assert loose.accepts({"a": 1, "b": 1}) and not loose.accepts({})


@pytest.mark.parametrize(
    ("slip", "value"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 2}, 3),
        ({"type": "string", "enum": [1, 2]}, 1),
        (closed(["a", "unlisted"], a={}), {"a": 1}),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#/properties/slip"}}, [[]]),
    ],
)
def test_a_contradiction_is_named_or_loosened_without_losing_its_argument(slip, value):
    schema = closed(["slip"], slip=slip, easy={"type": "integer"})
    with pytest.raises(UserError, match=r"no value fits .* at #/properties/slip"):
        JsonGrammar(schema)
    loose = JsonGrammar(schema, strict=False)
    assert loose.accepts({"slip": value}) and not loose.accepts({"slip": value, "easy": ""})


BERTH = closed(["berth"], berth={"type": "integer"})


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "oneOf": [BERTH, {}]},
        {"allOf": [{"anyOf": [BERTH]}]},
        {"$ref": "#/definitions/a", "definitions": {"a": BERTH}},
        {"patternProperties": {"^berth": {}}},
        {"properties": {"a": {"type": "string"}}, "if": {"required": ["a"]}, "then": BERTH},
        {"properties": {"at": {"type": "object", "oneOf": [BERTH]}}},
    ],
)
def test_arguments_that_typescript_would_hide_are_shown_to_kimi_as_json(parameters):
    tools = check_tools([{"name": "f", "parameters": parameters}])
    assert list(tool_variables(tools, KIMI)) == ["tools"]


@pytest.mark.parametrize("properties", [[5], ["a"], {"a": "string"}])
def test_a_malformed_schema_is_shown_to_kimi_as_json(properties):
    tools = check_tools([{"name": "f", "parameters": {"properties": properties}}])
    assert list(tool_variables(tools, KIMI)) == ["tools"]


def test_a_union_of_listed_arguments_stays_typescript():
    tools = check_tools([{"name": "f", "parameters": BERTH | {"anyOf": [{"required": ["berth"]}]}}])
    assert "berth: number" in tool_variables(tools, KIMI)["tools_ts_str"]


@pytest.mark.parametrize(
    "tool", [{"name": "f", "inputSchema": BERTH}, {"function": {"name": "f"}, "parameters": BERTH}]
)
def test_a_tools_misplaced_schema_is_refused(tool):
    with pytest.raises(UserError, match="has its schema"):
        check_tools([tool])


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_response_formats_schema_is_enforced_wherever_it_stands(kind):
    for place in {"schema": BERTH}, {"json_schema": {"name": "a", "schema": BERTH}}:
        assert schema_of({"type": kind, **place}) == BERTH
        with pytest.raises(UserError, match="one schema"):
            schema_of({"type": "text", **place})
    assert schema_of({"type": kind, "json_schema": BERTH}) == BERTH
    assert schema_of({"type": kind, "json_schema": {"name": "a"}}) == {"type": "object"}
    for wrong in {"properties": {}}, {"schema": BERTH, "json_schema": {"schema": {}}}:
        with pytest.raises(UserError, match="one schema"):
            schema_of({"type": kind, **wrong})

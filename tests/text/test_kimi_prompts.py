"""Kimi's prompts, against what Moonshot's own tokenizer class gives."""

import json

import pytest

from kdtree_jax import load_tokenizer
from tests.support.families import tool

HI = [{"role": "user", "content": "Hi"}]


def cases(path):
    return {case["name"]: case for case in map(json.loads, path.read_bytes().splitlines())}


def declared(tokenizer, tools):
    text = tokenizer.decode(tokenizer.apply_chat_template(HI, tools=tools))
    return text.removeprefix("<|im_system|>tool_declare<|im_middle|>").split("<|im_end|>")[0]


@pytest.fixture(scope="module")
def kimi(kimi_files):
    return load_tokenizer(kimi_files)


def test_every_conversation_gives_moonshots_ids(kimi, kimi_files):
    conversations = cases(kimi_files / "conversations.jsonl")
    assert len(conversations) >= 10
    for name, case in conversations.items():
        ids = kimi.apply_chat_template(
            case["messages"], tools=case["tools"], chat_template_kwargs=case["switches"]
        )
        if name == "developer_role":  # Moonshot's class prints that name, which Kimi never met
            assert kimi.decode(ids) == case["prompt"].replace("developer", "system")
        else:
            assert (kimi.decode(ids), ids) == (case["prompt"], case["token_ids"]), name


def test_every_declaration_is_moonshots(kimi, kimi_files):
    declarations = cases(kimi_files / "tool_declarations.jsonl")
    assert len(declarations) >= 223
    for name, case in declarations.items():
        compact = json.dumps(
            case["tools"], ensure_ascii=False, separators=(",", ":"), sort_keys=True
        )
        assert declared(kimi, case["tools"]) == (case["typescript"] or compact), name


def test_a_declaration_with_most_features(family):
    search = tool(
        "search",
        tags={"type": "array", "items": {"type": "string", "description": "A tag"}, "maxItems": 3},
        query={"type": "string", "description": "Words.\n\nAny order.", "minLength": 1},
        exact={"type": ["boolean", "null"], "default": False},
        sort={"anyOf": [{"enum": ["new", None]}, {"$ref": "#/$defs/Key"}], "default": "new"},
    )
    search["function"]["description"] = "Finds notes."
    key = {"type": "object", "additionalProperties": {"type": "integer"}}
    search["function"]["parameters"] |= {"required": ["query"], "$defs": {"Key": key}}
    assert declared(family("kimi"), [search, {"name": "ping"}]).split("\n") == [
        *("# Tools", "", "## functions", "namespace functions {"),
        *("interface Key {", "  [k: string]: number", "}"),
        *("// Finds notes.", "type search = (_: {"),
        *("  // Words.", "", "  // Any order.", "  // minLength: 1", "  query: string,"),
        *("  // Default: False", "  exact?: boolean | null,"),
        *('  // Default: "new"', '  sort?: "new" | None | Key,'),
        *("  // maxItems: 3", "  tags?: Array<", "    // A tag", "    string", "  >"),
        *("}) => any;", "type ping = (_: {}) => any;", "}", ""),
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {"const": 1},
        {"$ref": "#/x"},
        {"type": "string", "enum": [1]},
        {"type": "text"},
        5,
        None,
        "a",
    ],
)
def test_one_schema_without_typescript_sends_all_tools_as_json(schema, family):
    tools = [tool("a"), tool("b", field=schema)]
    compact = json.dumps(tools, separators=(",", ":"), sort_keys=True)
    assert declared(family("kimi"), tools) == compact

"""Conversations and tools on their way into a prompt."""

import copy
import json

import jinja2
import pytest

from kdtree_jax import load_tokenizer
from kdtree_jax.errors import UserError
from kdtree_jax.text.messages import MAX_MESSAGES
from kdtree_jax.text.tools import formats
from kdtree_jax.text.tools.calls import ToolCall
from tests.support import families, oracles
from tests.support.families import call, tool

FAMILIES = list(families.CONTROLS)
TOOLS = [tool("get-time", zone={"type": "string", "description": "Such as <Oslo> or 東京"})]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt(tokenizer, messages, **options):
    return tokenizer.decode(tokenizer.apply_chat_template(messages, **options))


def nested(levels):
    value = "x"
    for _ in range(levels):
        value = [value]
    return value


HI = [turn("user", "Hi")]
LOOP = [
    turn("system", "Be brief: a[0] < b."),
    turn("user", "Name a fruit."),
    turn("assistant", "Fig.", reasoning_content="Plum?"),
    turn("user", " Time? "),
    turn(
        "assistant",
        "",
        reasoning_content="Ask.",
        tool_calls=[call("functions.get-time:0", "get-time", {"zone": "<é>"})],
    ),
    turn("tool", '{"at": [9, "<am>"]}', tool_call_id="functions.get-time:0"),
]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_as_clients_write_it_gives_transformers_ids(
    name, thinking, family, real_template, tmp_path
):
    template = real_template(name)
    theirs = oracles.require("transformers").PreTrainedTokenizerFast(
        tokenizer_object=families.write_tokenizer(tmp_path, name),
        bos_token="<|begin_of_text|>" if name == "llama" else None,
        chat_template=template,
    )
    tools = None if name == "kimi" else TOOLS  # its TypeScript has a test of its own
    switches = {"thinking": thinking, "enable_thinking": thinking, "add_generation_prompt": True}
    expected = theirs.apply_chat_template(LOOP, tools=tools, **switches)["input_ids"]

    sent = copy.deepcopy(LOOP)
    sent[1]["content"] = [{"type": "text", "text": "Name a "}, {"type": "text", "text": "fruit."}]
    sent[2] |= {"tool_calls": [], "refusal": None, "name": None}
    sent[4] = turn("assistant", None, reasoning="Ask.", reasoning_content=None)
    sent[4]["tool_calls"] = [call("call_9", "get-time", '{"zone": "<é>"}')]
    sent[5]["tool_call_id"] = "call_9"
    untouched = copy.deepcopy(sent)
    ours = family(name, template)
    for messages in (LOOP, sent):
        assert ours.apply_chat_template(messages, tools=tools, thinking=thinking) == expected
    assert sent == untouched


@pytest.mark.parametrize(
    ("name", "form"), [("kimi", formats.KIMI), ("qwen3", formats.QWEN3), ("llama", formats.LLAMA3)]
)
def test_each_format_is_what_its_template_prints(name, form, templated):
    tokenizer = templated(name)
    assert tokenizer.call_format is form
    assert form.write("get-time", 0, '{"zone": "<é>"}') in prompt(tokenizer, LOOP, tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_control_strings_stay_text_wherever_a_user_can_write(name, templated):
    def controls(text):
        tools = [tool("t", **{text: {"enum": [text], "description": text}})]
        tools[0]["function"]["description"] = text
        calls = [call(text, text, json.dumps({text: text}))]
        messages = [
            *(turn("system", text), turn("user", text, name=text)),
            turn("assistant", None, reasoning=text, tool_calls=calls),
            turn("tool", text, tool_call_id=text),
        ]
        kwargs = {"date_string": text}
        ids = tokenizer.apply_chat_template(messages, tools=tools, chat_template_kwargs=kwargs)
        assert tokenizer.decode(ids).count(text) >= 8
        return list(filter(tokenizer.is_control, ids))

    tokenizer = templated(name)
    assert controls("".join(tokenizer.special_ids) + ".") == controls("plain")


def test_the_template_finds_old_reasoning_and_cuts_it(templated):
    def after(answer):
        return templated("qwen3").apply_chat_template([*HI, turn("assistant", answer), *HI])

    assert after("<think>\nplum?\n</think>\n\n<|im_end|>Fig.") == after("<|im_end|>Fig.")


@pytest.mark.parametrize(
    "expression",
    [
        "c.split('</think>')[-1]",
        "c.rsplit('<', 1) | join('|')",
        "c.partition('</think>') | join('|')",
        "c.rpartition('<think>')[0]",
        "c.replace('</think>', '')",
        "c | replace('<', '(', 2)",
        "c[c.find('</think>') :] ~ c.count('<') ~ c.startswith(('x', '<think>'))",
        "c.strip('<>') ~ c.removeprefix('<think>') ~ c.removesuffix('<b>')",
        "'</think>' in c and c[0] == '<' and c[:7] in ['<think>']",
        "'{}!'.format(c.split()[0].upper())",
    ],
)
def test_a_template_sees_the_real_text_and_cannot_make_a_control_of_it(expression, family):
    content = "<think>a </think> <|im_</think>end|> é<b>"
    template = f"{{% set c = messages[0].content %}}{{{{ c }}}}<|im_end|>{{{{ {expression} }}}}"
    tokenizer = family("qwen3", template)
    messages = [turn("user", content)]
    ids = tokenizer.apply_chat_template(messages)
    assert tokenizer.decode(ids) == jinja2.Template(template).render(messages=messages)
    assert sum(map(tokenizer.is_control, ids)) == 1


def test_tojson_leaks_no_disguise(family):
    tokenizer = family("qwen3", "{{ messages[0].content | tojson(ensure_ascii=True) }}")
    content = "<think>é😀\x7f\n"
    ids = tokenizer.apply_chat_template([turn("user", content)])
    assert tokenizer.decode(ids) == json.dumps(content)
    assert not any(map(tokenizer.is_control, ids))


def test_a_filter_that_the_disguise_misleads_gives_the_real_text_or_a_refusal(family):
    tokenizer = family("qwen3", "{{ messages[0].content }} {{ messages[0].content | escape }}")
    assert prompt(tokenizer, [turn("user", "a<b")]) == "a<b a&lt;b"
    with pytest.raises(UserError, match="cannot be kept as text"):
        prompt(tokenizer, [turn("user", "<think>")])


def test_half_a_character_cannot_pass_for_a_disguise(family):
    tokenizer = family("qwen3", "{{ messages[0].content }}")
    assert prompt(tokenizer, [turn("user", "\ud800think>")]) == "\ufffdthink>"


def test_a_control_string_cannot_be_split_over_messages(family):
    tokenizer = family("qwen3", "{% for m in messages %}{{ m.content }}{% endfor %}")
    ids = tokenizer.apply_chat_template([turn("user", "<"), turn("user", "think>")])
    assert not any(map(tokenizer.is_control, ids))


def test_a_developer_turn_is_the_systems_unless_the_template_names_the_role(templated, family):
    developer, system = ([turn(role, "Rhyme."), *HI] for role in ("developer", "system"))
    for name in FAMILIES:
        assert prompt(templated(name), developer) == prompt(templated(name), system)
    named = "{% for m in messages %}{{ {'developer': 'D', 'user': 'U'}[m.role] + m.content }}"
    assert prompt(family("qwen3", named + "{% endfor %}"), developer) == "DRhyme.UHi"


def test_a_later_system_turn_is_the_users_where_it_would_be_lost(family):
    first_only = "{% for m in messages if m == messages[0] or m.role == 'user' %}"
    tokenizer = family("qwen3", first_only + "{{ m.role + m.content }}{% endfor %}")
    assert (
        prompt(tokenizer, [turn("system", "1"), *HI, turn("system", "2")]) == "system1userHiuser2"
    )


@pytest.mark.parametrize("as_files", [False, True])
def test_a_template_named_tool_use_renders_tools_and_calls(as_files, tmp_path):
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    # As Hermes 3's does, it loops over the tools without asking whether there are any.
    tool_use = "{% for tool in tools %}{% endfor %}" + families.TEMPLATES["qwen3"]
    listed = [{"name": "default", "template": plain}, {"name": "tool_use", "template": tool_use}]
    families.write_tokenizer(tmp_path, "qwen3", plain if as_files else listed)
    if as_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.call_format is formats.QWEN3
    assert prompt(tokenizer, HI) == "Hi" and "get-time" in prompt(tokenizer, HI, tools=TOOLS)
    assert "<tool_call>" in prompt(tokenizer, LOOP)


def test_what_a_template_would_drop_is_refused(templated, family):
    with pytest.raises(UserError, match="would leave out the 'critic' turn 'No'"):
        prompt(templated("qwen3"), [*HI, turn("critic", "No")])
    plain = family("qwen3", "{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(UserError, match="would leave out the call of 'get-time'"):
        prompt(plain, LOOP)
    with pytest.raises(UserError, match="cannot take tools"):
        prompt(plain, HI, tools=TOOLS)
    assert prompt(plain, HI, tools=[]) == "Hi"


def test_calls_in_another_format_are_not_taken_for_the_vocabularys(family):
    template = families.TEMPLATES["qwen3"].replace('{"name": "', '<function="')
    with pytest.raises(UserError, match="none of the formats of Kimi, Qwen3, Llama"):
        family("qwen3", template).require_call_format()


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [
        (["x", "y"], ["y", "x"], [1, 0]),
        (["call_0", "call_0"], ["call_0", "call_0"], [0, 1]),
        ([None, None], [None, None], [0, 1]),
        (["functions.a:7", "functions.b:8"], ["functions_b_8", "functions.a:7"], [1, 0]),
    ],
    ids=["out of order", "repeated", "missing", "mangled"],
)
def test_kimis_history_ids_are_rewritten_whatever_they_were(call_ids, result_ids, order, templated):
    calls = [call(call_id, name, "{}") for call_id, name in zip(call_ids, "ab", strict=True)]
    results = [turn("tool", "R", tool_call_id=result_id) for result_id in result_ids]
    text = prompt(
        templated("kimi"), [*HI, *[turn("assistant", "", tool_calls=calls), *results] * 2]
    )
    ids = ["functions.a:0", "functions.b:1", "functions.a:2", "functions.b:3"]
    assert [each.split("<")[0] for each in text.split("<|tool_call_begin|>")[1:]] == ids
    answered = [each.split("\n")[0] for each in text.split("## Return of ")[1:]]
    assert answered == [ids[first + index] for first in (0, 2) for index in order]


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_results_without_ids_follow_their_calls_and_nothing_is_lost(name, templated):
    calls = [ToolCall("x", "first", "{}"), ToolCall("y", "second", '{"n": 1}')]
    results = [turn("tool", "RY", tool_call_id="y"), turn("tool", "RX", tool_call_id="x")]
    text = prompt(templated(name), [*HI, turn("assistant", "Wait.", tool_calls=calls), *results])
    middle = ["RX", "second", '{"n": 1}'] if name == "llama" else ["second", '{"n": 1}', "RX"]
    places = [text.index(word) for word in ["Wait.", "first", *middle, "RY"]]
    assert places == sorted(places)


def test_older_and_rarer_forms_read_like_the_usual_ones(family):
    class Reply:
        def model_dump(self):
            return turn("assistant", None, function_call={"name": "f", "arguments": ""})

    rare = [*HI, Reply(), turn("function", ["R"]), turn("assistant", None, refusal="No.")]
    usual = [*HI, turn("assistant", "", tool_calls=[call("1", "f", "{}")])]
    usual += [turn("tool", "R", tool_call_id="1"), turn("assistant", "No.")]
    bare = [TOOLS[0]["function"] | {"strict": None}]
    assert prompt(family("kimi"), rare, tools=bare) == prompt(family("kimi"), usual, tools=TOOLS)


def test_switches_reach_the_template_under_either_familys_name(templated):
    kimi = templated("kimi")
    assert "Plum?" not in prompt(kimi, LOOP)
    assert "Plum?" in prompt(kimi, LOOP, chat_template_kwargs={"preserve_thinking": True})
    for tokenizer in (kimi, templated("qwen3")):
        off = prompt(tokenizer, HI, thinking=False)
        assert off != prompt(tokenizer, HI)
        for name in ("thinking", "enable_thinking"):
            assert prompt(tokenizer, HI, chat_template_kwargs={name: False}) == off


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinking": "false"}, "thinking must be True or False, got 'false'"),
        ({"add_generation_prompt": "no"}, "add_generation_prompt must be"),
        ({"chat_template_kwargs": {"preserve_thinking": "false"}}, "preserve_thinking must be"),
        ({"chat_template_kwargs": {"thinking": True, "enable_thinking": False}}, "they differ"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": "x"}, "must be a dict"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [print]}, "tool 0 must be a dict"),
        ({"tools": TOOLS * 2}, "2 tools are named 'get-time'"),
        ({"tools": [tool('a"b')]}, "tool 0 needs a name"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "name it parameters"),
        ({"tools": [{"name": "a", "parameters": "{}"}]}, "needs a schema as its parameters"),
        ({"tools": [tool("a", b=nested(1200))]}, "tool 0 is nested more than 100"),
        ({"messages": [turn("user", "a", b=nested(1200))]}, "message 0 is nested more than 100"),
        ({"messages": HI * (MAX_MESSAGES + 1)}, "the limit is 50,000"),
        ({"messages": [turn("user", b"Hi")]}, "message 0 needs a string"),
        ({"messages": [turn("user", 0)]}, "message 0 needs a string"),
        ({"messages": [turn("assistant", "", tool_calls=[{}])]}, "without a function's name"),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, message, family):
    with pytest.raises(UserError, match=message):
        family("llama").apply_chat_template(**{"messages": HI} | options)


def test_the_deepest_schema_that_is_allowed_renders(family):
    schema = {"type": "string"}
    for _ in range(95):
        schema = {"type": "array", "items": schema}
    assert prompt(family("kimi"), HI, tools=[tool("a", b=schema)]).count("Array<") == 95

"""What each endpoint makes of an agent's request, before any engine sees it."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from kdtree_jax.errors import PromptTooLongError, UserError
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.api.completions import CompletionBody
from kdtree_jax.server.api.messages import MessagesBody
from kdtree_jax.server.api.responses import ResponsesBody
from kdtree_jax.server.api.responses_tools import Toolbox
from kdtree_jax.server.choice import Update
from kdtree_jax.text.tools.calls import ToolCall
from kdtree_jax.text.tools.declarations import function_names
from kdtree_jax.text.transcript import Piece
from tests.support import families, scripted_model, toy
from tests.support.families import call, tool

HI = {"role": "user", "content": "Hi"}
OBJECT = {"type": "object"}
TIDE = {"type": "object", "properties": {"tide": {"enum": ["low"]}}}


@pytest.fixture(scope="module")
def model(scripted_folder):
    return scripted_model.served(scripted_folder)


def reply_to(model, body_type, **body):
    return body_type.parse(json.dumps(body).encode()).prepare(model)


def request(model, body_type, **body):
    return reply_to(model, body_type, **body).choices[0].request


def prompt(model, body_type, **body):
    return model.tokenizer.decode(request(model, body_type, **body).prompt_ids)


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def test_one_history_gives_one_prompt_on_every_endpoint(model):
    """So it also hits the prefix cache on any of them."""
    output = [text("1"), text("\ud83d"), {"type": "image"}]
    made = {"name": "f", "arguments": '{"at": "é"}'}
    chat = [
        {"role": "developer", "content": "Rules \ud83d"},
        {"role": "assistant", "content": "Hello"},
        {
            "role": "assistant",
            "content": "So",
            "reasoning": "Hm",
            "tool_calls": [made | {"id": "a"}],
        },
        {"role": "tool", "tool_call_id": "a", "content": output},
    ]
    items = [
        {"role": "assistant", "content": "Hello"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", **turn("assistant", {"type": "output_text", "text": "So"})},
        {"type": "function_call", "call_id": "b", **made},
        {"type": "function_call_output", "call_id": "b", "output": output},
    ]
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"at": "é"}}
    messages = [
        {"role": "assistant", "content": "Hello"},
        turn("assistant", {"type": "thinking", "thinking": "Hm"}, text("So"), use),
        turn("user", {"type": "tool_result", "tool_use_id": "c", "content": output}),
    ]
    shown = prompt(model, ChatBody, messages=chat)
    assert "system<|im_middle|>Rules \ufffd" in shown and "<think>Hm</think>So<|tool" in shown
    assert "## Return of functions.f:0\n1\n\ufffd\n[An image is left out" in shown
    assert prompt(model, ResponsesBody, input=items, instructions="Rules \ud83d") == shown
    options = {"system": "Rules \ud83d", "thinking": {"type": "adaptive"}}
    assert prompt(model, MessagesBody, messages=messages, **options) == shown
    assert prompt(model, CompletionBody, prompt="a\ud83d") == "a\ufffd"


@pytest.mark.parametrize("keep", ["all", {"type": "all"}])
def test_anthropics_history_keeps_its_order(keep, model):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "hit"}]}
    use = {"type": "tool_use", "id": "a", "name": "get_time", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "9", "is_error": True}
    body = {
        "system": "x-anthropic-billing-header: cch=1;\nBe brief.",
        "messages": [
            HI,
            {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
            turn("assistant", search, found, {"type": "redacted_thinking", "data": "x"}, use),
            turn("user", failed, text("Thanks")),
            {"role": "system", "content": "A reminder"},
            turn("assistant", text("So")),
            turn("user", text("")),
        ],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]},
    }
    conversation = MessagesBody.parse(json.dumps(body).encode()).conversation(model)
    assert [(each["role"], each["content"]) for each in conversation.messages] == [
        *[("system", "Be brief."), ("user", "Hi"), ("assistant", ""), ("tool", '{"type": "hit"}')],
        *[("assistant", ""), ("tool", "9"), ("user", "Thanks"), ("system", "A reminder")],
        *[("assistant", "So"), ("user", "")],
    ]
    assert conversation.switches == {"preserve_thinking": True} and not conversation.continues
    assert "functions.get_time:1\nError: 9" in prompt(model, MessagesBody, **body)


def test_anthropics_deferred_tools_are_declared_once_they_are_found(model):
    def declared(*messages, more=(), **options):
        tools = [{"name": n, "input_schema": OBJECT, "defer_loading": n != "find"} for n in names]
        body = {"messages": [HI, *messages], "tools": [*tools, *more], **options}
        return function_names(request(model, MessagesBody, **body).tools)

    names = ["find", "moor", "tow"]
    found = [{"type": "tool_reference", "tool_name": "tow"}]
    result = turn("user", {"type": "tool_result", "tool_use_id": "a", "content": found})
    assert declared() == ["find"]
    assert declared(result) == ["find", "tow"]
    assert declared(tool_choice={"type": "tool", "name": "moor"}) == ["find", "moor"]
    assert declared(more=[{"type": "tool_search_tool_regex", "name": "search"}]) == names
    changes = [
        {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        for kind, name in [("tool_addition", "moor"), ("tool_removal", "find")]
    ]
    assert declared(turn("system", *changes)) == ["moor"]


def test_openais_deferred_tools_are_declared_once_they_are_found(model):
    def declared(items, tools):
        return function_names(request(model, ResponsesBody, input=[HI, *items], tools=tools).tools)

    search = {"type": "tool_search", "execution": "client", "parameters": OBJECT}
    moor = {"type": "function", "name": "moor", "defer_loading": True}
    boat = {"type": "namespace", "name": "boat", "tools": [moor]}
    made = Toolbox([search]).item(ToolCall("a", "tool_search", '{"query": "boat"}'))
    assert made == {
        **{"type": "tool_search_call", "call_id": "a", "execution": "client"},
        "arguments": {"query": "boat"},
    }
    items = [made, {"type": "tool_search_output", "call_id": "a", "tools": [boat]}]
    assert declared([], [search, boat]) == ["tool_search"]
    assert (
        declared(items, [search, boat]) == declared(items, [search]) == ["tool_search", "boat.moor"]
    )
    assert declared([], [{"type": "tool_search"}, boat]) == ["boat.moor"]
    shown = prompt(model, ResponsesBody, input=items, tools=[search])
    assert "functions.tool_search:0\nThe tool boat.moor can now be called." in shown


def test_the_calls_of_openais_own_tools_are_shown_as_functions(model):
    items = [
        {"type": "image_generation_call", "id": "i", "result": "AAAA"},
        {"type": "local_shell_call", "id": "x", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "a", "output": "a.txt"},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    shown = prompt(model, ResponsesBody, input=[HI, *items])
    assert "AAAA" not in shown and '{"action": {"command": ["ls"]}}' in shown
    assert "functions.local_shell:1\na.txt" in shown and shown.endswith("<think></think>")


def test_allowed_tools_limit_the_calls_but_not_the_declarations(model):
    tools = [tool("a"), tool("b")]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    body = {"messages": [HI], "tools": tools}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    limited = request(model, ChatBody, **body, tool_choice=choice)
    assert limited.prompt_ids == request(model, ChatBody, **body).prompt_ids
    alone = request(model, ChatBody, messages=[HI], tools=tools[1:], tool_choice="required")
    assert (limited.grammar, limited.tools) == (alone.grammar, alone.tools)
    with pytest.raises(UserError, match="allows 'b', which is not among the tools"):
        request(model, ChatBody, messages=[HI], tools=tools[:1], tool_choice=choice)


def test_a_history_with_calls_and_no_tools_forbids_another_call(model):
    past = {"role": "assistant", "tool_calls": [call("a", "f", "{}")]}
    forbidding = request(model, ChatBody, messages=[HI], tools=[tool("f")], tool_choice="none")
    assert request(model, ChatBody, messages=[HI, past, HI]).grammar == forbidding.grammar
    assert request(model, ChatBody, messages=[HI]).grammar is None


def test_every_way_to_continue_a_turn(model):
    begun = {"role": "assistant", "content": "It is"}
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    shown = prompt(model, ChatBody, messages=[HI, begun], **vllm)
    assert shown.endswith("<think></think>It is")
    assert prompt(model, ChatBody, messages=[HI, begun | {"partial": True}]) == shown
    assert prompt(model, MessagesBody, messages=[HI, begun]) == shown
    with pytest.raises(UserError, match="cannot be used to continue"):
        request(model, ChatBody, messages=[HI, begun], regex="a", **vllm)
    thought = begun | {"content": None, "reasoning": "Hm"}
    grammar = request(model, ChatBody, messages=[HI, thought], regex="a", **vllm).grammar
    assert grammar == request(model, ChatBody, messages=[HI], regex="a").grammar


def test_a_schema_beside_json_object_is_enforced(model):
    form = {"type": "json_object", "schema": TIDE}
    assert (
        request(model, ResponsesBody, input="Hi", text={"format": form}).params.json_schema == TIDE
    )


def test_a_template_that_always_thinks_serves_whoever_does_not_forbid_it(scripted_folder, tmp_path):
    folder = shutil.copytree(scripted_folder, tmp_path / "model")
    template = families.TEMPLATES["kimi"].replace('{{ "</think>" if not thinking }}', "")
    (folder / "chat_template.jinja").write_text(template)
    model = scripted_model.served(folder)
    assert prompt(model, MessagesBody, messages=[HI]).endswith("<think>")
    with pytest.raises(UserError, match="cannot turn thinking off"):
        request(model, MessagesBody, messages=[HI], thinking={"type": "disabled"})


def test_kimi_gets_moonshots_sampling_unless_its_files_say_otherwise(toy_target, tmp_path):
    def settings(generation, **asked):
        (folder / "generation_config.json").write_text(json.dumps(generation))
        params = request(scripted_model.served(folder), ChatBody, messages=[HI], **asked).params
        return params.temperature, params.top_p

    folder = toy.write_tokenizer(shutil.copytree(toy_target, tmp_path / "model"))
    assert settings({}) == (1, 0.95)
    assert settings({}, chat_template_kwargs={"thinking": False}) == (0.6, 0.95)
    assert settings({"temperature": 0.8}, reasoning_effort="none", top_p=0.5) == (0.8, 0.5)


def test_a_stream_opens_before_the_engine_begins_and_only_once(model):
    def kinds(body_type, **body):
        reply = reply_to(model, body_type, stream=True, **body)
        stream = reply.opening() + reply.heartbeat() + reply.opening() + reply.render([])
        events = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: ")]
        return [event.get("type") or event["choices"][0].get("delta", "") for event in events]

    assert kinds(ChatBody, messages=[HI], n=2) == [{"role": "assistant", "content": ""}] * 2 + [{}]
    assert kinds(CompletionBody, prompt="Hi") == [""]
    assert kinds(MessagesBody, messages=[HI]) == ["message_start", "ping"]
    assert kinds(ResponsesBody, input="Hi") == ["response.created", *["response.in_progress"] * 2]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_stream_has_reasoning_under_one_name(field, model):
    reply = reply_to(replace(model, reasoning_field=field), ChatBody, messages=[HI], stream=True)
    [chunk] = reply.events(Update(reply.choices[0], Piece("Hm"), slice(0), False, None))
    assert chunk["choices"][0]["delta"] == {field: "Hm"}


def test_a_number_beyond_floats_leaves_a_reply_valid_json(model):
    def whole(body_type, **body):
        reply = reply_to(model, body_type, **body)
        piece = Piece(tool_calls=(ToolCall("a", "f", '{"n": [-1e999, 0.5]}'),))
        update = Update(reply.choices[0], piece, slice(0), True, "tool_calls")
        return json.loads(json.dumps(reply.whole([update]), allow_nan=False))

    [block] = whole(MessagesBody, messages=[HI])["content"]
    assert block["input"] == {"n": [-sys.float_info.max, 0.5]}
    function = {"type": "function", "name": "f", "output_schema": {"maximum": float("inf")}}
    [repeated] = whole(ResponsesBody, input="Hi", tools=[function])["tools"]
    assert repeated["output_schema"] == {"maximum": None}


def test_what_would_cost_out_of_proportion_is_refused_early(model, monkeypatch):
    with pytest.raises(UserError, match="would repeat 2,667,000 ids and scores"):
        request(model, CompletionBody, prompt="a" * 1000, n=128, echo=True, logprobs=20)
    with pytest.raises(UserError, match=r"tools\[0\]\.name must be 1 to 256"):
        request(model, ResponsesBody, input="Hi", tools=[{"type": "namespace", "name": "a" * 999}])
    everything = list(range(toy.VOCAB))
    with pytest.raises(UserError, match="min_tokens cannot be met"):
        request(model, CompletionBody, prompt="a", min_tokens=1, stop_token_ids=everything)

    encoded = []
    encode = model.tokenizer._vocabulary.encode
    monkeypatch.setattr(
        model.tokenizer._vocabulary,
        "encode",
        lambda t, **k: encoded.append(len(t)) or encode(t, **k),
    )
    for count in (1, 200):
        turns = [{"role": "assistant", "content": "a" * (200_000 // count)}] * count
        with pytest.raises(PromptTooLongError):
            request(model, ChatBody, messages=turns)
    assert sum(encoded) < 100_000

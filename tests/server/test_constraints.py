"""Each endpoint's way to force a call or a schema. Left free, the model would do otherwise."""

import json

import pytest

from tests.support.servers import MODEL

ONE_ZONE = {
    "type": "object",
    "properties": {"zone": {"const": "UTC"}},
    "required": ["zone"],
    "additionalProperties": False,
}
NAMES = "get_weather", "get_time"
ASKED = {"model": MODEL, "messages": [{"role": "user", "content": "sunny"}], "max_tokens": 200}


def chat(remote, *, forced=None, schema=None):
    options = {}
    if forced:
        functions = [{"name": name, "parameters": ONE_ZONE} for name in NAMES]
        options["tools"] = [{"type": "function", "function": each} for each in functions]
        named = {"type": "function", "function": {"name": forced}}
        options["tool_choice"] = "required" if forced == "any" else named
    if schema:
        named = {"name": "zone", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    message = remote.openai().chat.completions.create(**ASKED, **options).choices[0].message
    calls = [call.function for call in message.tool_calls or ()]
    return message.content, [(call.name, json.loads(call.arguments)) for call in calls]


def messages(remote, *, forced=None, schema=None):
    options = {"thinking": {"type": "adaptive"}}
    if forced:
        options["tools"] = [{"name": name, "input_schema": ONE_ZONE} for name in NAMES]
        named = {"type": "tool", "name": forced}
        options["tool_choice"] = {"type": "any"} if forced == "any" else named
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    blocks = remote.anthropic().messages.create(**ASKED, **options).content
    calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
    return "".join(block.text for block in blocks if block.type == "text"), calls


def responses(remote, *, forced=None, schema=None):
    options = {"model": MODEL, "input": "sunny", "max_output_tokens": 200}
    if forced:
        options["tools"] = [{"type": "function", "name": n, "parameters": ONE_ZONE} for n in NAMES]
        named = {"type": "function", "name": forced}
        options["tool_choice"] = "required" if forced == "any" else named
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "zone", "schema": schema}}
    response = remote.openai().responses.create(**options)
    calls = [item for item in response.output if item.type == "function_call"]
    return response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("ask", [chat, messages, responses])
def test_a_forced_call_and_a_schema(remote, ask):
    assert ask(remote) == ("It is fine in Oslo today.", [])
    assert ask(remote, forced="get_time")[1] == [("get_time", {"zone": "UTC"})]
    name, arguments = ask(remote, forced="any")[1][0]
    assert name in NAMES and arguments == {"zone": "UTC"}
    assert json.loads(ask(remote, schema=ONE_ZONE)[0]) == {"zone": "UTC"}


def test_a_regex_on_a_text_completion(remote):
    for field in {"regex": "yes"}, {"structured_outputs": {"regex": "yes"}}:
        [choice] = remote.ok("/v1/completions", {"prompt": "It is ", **field})["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("yes", "stop")

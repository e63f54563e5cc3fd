"""/v1/responses, through the openai package."""

import json

import openai
import pytest

from tests.support.servers import CITY, MODEL, ZONE

TOOLS = [
    {"type": "function", "name": "get_weather", "parameters": CITY},
    {"type": "function", "name": "get_time", "parameters": ZONE},
]


def answer(remote, streamed, **options):
    api = remote.openai().responses
    if not streamed:
        return api.create(model=MODEL, **options)
    with api.stream(model=MODEL, **options) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_whose_second_turn_hits_the_cache(remote, streamed):
    items = [{"role": "user", "content": "Tell me both the weather and the time."}]
    options = {"tools": TOOLS, "instructions": "Be brief.", "store": False}
    first = answer(remote, streamed, input=items, **options)
    thought, *calls = first.output
    assert (thought.content[0].text, first.status) == ("I should look it up.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("get_weather", {"city": "Oslo"}),
        ("get_time", {"zone": "CET"}),
    ]
    assert first.usage.output_tokens_details.reasoning_tokens == 3

    items += first.output
    items += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in calls
    ]
    second = answer(remote, streamed, input=items, **options)
    assert second.output_text == "It is fine in Oslo today."
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens // 64 * 64


def test_codexs_free_text_tool_in_a_namespace(remote, slow_steps, monkeypatch):
    monkeypatch.setattr("kdtree_jax.server.event_stream._HEARTBEAT_SECONDS", 0.01)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    patch = {"type": "custom", "name": "apply_patch", "format": grammar}
    options = {
        "tools": [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"origin": "cli"}},
    }
    items = [{"role": "user", "content": "Edit it."}]
    first = answer(remote, True, input=items, **options)
    call = first.output[-1]
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "apply_patch")
    assert call.input == "+line"
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "sunny"}
    second = answer(remote, False, input=[*items, *first.output, result], **options)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens // 64 * 64


def test_the_events_are_numbered_and_end_with_their_own_items(remote, slow_steps):
    body = {"input": "sunny", "max_output_tokens": 4, "stream": True}
    events = remote.ok("/v1/responses", body)
    response = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["output"] == [e["item"] for e in events if e["type"].endswith("item.done")]
    text = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert text == response["output"][1]["content"][0]["text"] == "It is fine in "


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "nothing is stored"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "is an image"),
        ({"input": 5}, "input must be"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(remote, change, named):
    with pytest.raises(openai.BadRequestError, match=named):
        answer(remote, False, **{"input": "Hi"} | change)

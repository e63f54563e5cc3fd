"""/v1/messages, through the anthropic package."""

import anthropic
import pytest

from tests.support.scripted_model import CONTEXT
from tests.support.servers import CITY, MODEL, ZONE

TOOLS = [{"name": "get_weather", "input_schema": CITY}, {"name": "get_time", "input_schema": ZONE}]
THINKING = {"type": "adaptive"}


def user(content):
    return [{"role": "user", "content": content}]


def answer(remote, streamed, messages, max_tokens=100, **options):
    api = remote.anthropic().messages
    options |= {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
    if not streamed:
        return api.create(**options)
    with api.stream(**options) as stream:
        return stream.get_final_message()


def system(request_number):
    """As Claude Code writes it."""
    texts = f"x-anthropic-billing-header: cch={request_number};", "Be brief."
    return [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_whose_second_turn_hits_the_cache(remote, streamed):
    messages = user("Tell me both the weather and the time.")
    options = {"tools": TOOLS, "thinking": THINKING}
    first = answer(remote, streamed, messages, system=system(1), **options)
    thought, *calls = first.content
    assert (thought.thinking, first.stop_reason) == ("I should look it up.", "tool_use")
    assert thought.signature
    assert [(call.name, call.input) for call in calls] == [
        ("get_weather", {"city": "Oslo"}),
        ("get_time", {"zone": "CET"}),
    ]

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "sunny"} for c in calls]
    messages += [{"role": "assistant", "content": first.content}, *user(results)]
    second = answer(remote, streamed, messages, system=system(2), **options)
    assert (second.content[1].text, second.stop_reason) == ("It is fine in Oslo today.", "end_turn")
    cached = (first.usage.input_tokens + first.usage.output_tokens) // 64 * 64
    assert (first.usage.cache_read_input_tokens, second.usage.cache_read_input_tokens) == (
        0,
        cached,
    )
    counted = remote.anthropic().messages.count_tokens(
        model=MODEL, messages=messages, system=system(3), **options
    )
    assert counted.input_tokens == second.usage.input_tokens + cached


@pytest.mark.parametrize("streamed", [False, True])
def test_each_way_to_end(remote, streamed):
    def ending(text, **options):
        message = answer(remote, streamed, user(text), **options)
        [block] = message.content  # thinking is off unless it is asked for
        return getattr(block, "text", None), message.stop_reason, message.stop_sequence

    assert ending("sunny", stop_sequences=["no", "in O"]) == (
        "It is fine ",
        "stop_sequence",
        "in O",
    )
    assert ending("sunny", max_tokens=2) == ("It is fine in ", "max_tokens", None)
    assert ending("Sing" + "." * (CONTEXT - 40))[1] == "model_context_window_exceeded"
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    assert ending("both", tools=TOOLS, tool_choice=one_call) == (None, "tool_use", None)


def test_every_block_is_started_and_stopped_in_order(remote, slow_steps, monkeypatch):
    monkeypatch.setattr("kdtree_jax.server.event_stream._HEARTBEAT_SECONDS", 0.01)
    body = {"messages": user("Weather?"), "tools": TOOLS, "thinking": THINKING, "stream": True}
    events = [(event["type"], event.get("index")) for event in remote.ok("/v1/messages", body)]
    assert ("ping", None) in events
    assert list(dict.fromkeys(each for each in events if each[0] != "ping")) == [
        ("message_start", None),
        *[("content_block_start", 0), ("content_block_delta", 0)],
        *[("content_block_stop", 0), ("content_block_start", 1), ("content_block_delta", 1)],
        *[("content_block_stop", 1), ("message_delta", None), ("message_stop", None)],
    ]


def test_a_last_turn_of_the_assistants_is_continued(remote):
    begun = {"role": "assistant", "content": "It is "}
    [block] = answer(remote, False, [*user("Hi"), begun]).content
    assert block.text == "fine in Oslo today."


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": user([{"type": "image", "source": {}}])}, r"messages\[0\].content\[0\]"),
        ({"messages": user([{"type": "tool_result"}])}, "tool_use_id is missing"),
        ({"messages": user(5)}, "content must be"),
        ({"extra_body": {"safeguards": [{}]}}, "safeguards"),
        ({"messages": user("." * CONTEXT)}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"container": "box"}, "container"),
    ],
)
def test_a_mistake_is_a_400_in_anthropics_shape(remote, change, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        answer(remote, False, **{"messages": user("Hi")} | change)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"

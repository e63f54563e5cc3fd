"""/v1/chat/completions, through the openai package."""

import json

import openai
import pytest

from tests.support import families
from tests.support.scripted_model import CONTEXT
from tests.support.servers import CITY, MODEL, ZONE

TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": "get_time", "parameters": ZONE, "strict": True}},
]


def user(text):
    return [{"role": "user", "content": text}]


def answer(remote, streamed, messages, **options):
    completions = remote.openai().chat.completions
    if not streamed:
        return completions.create(model=MODEL, messages=messages, **options)
    usage = {"include_usage": True}
    with completions.stream(model=MODEL, messages=messages, stream_options=usage, **options) as s:
        return s.get_final_completion()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_whose_second_turn_hits_the_cache(remote, llm, streamed):
    messages = user("Tell me both the weather and the time.")
    first = answer(remote, streamed, messages, tools=TOOLS)
    [choice] = first.choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert choice.message.reasoning_content == "I should look it up."
    assert getattr(choice.message, "reasoning", None) == (
        None if streamed else "I should look it up."
    )
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("get_weather", {"city": "Oslo"}),
        ("get_time", {"zone": "CET"}),
    ]
    assert calls[0].id != calls[1].id
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert first.usage.completion_tokens_details.reasoning_tokens == 3

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls]
    messages += [choice.message, *results]
    second = answer(remote, streamed, messages, tools=TOOLS)
    [choice] = second.choices
    assert (choice.message.content, choice.finish_reason) == ("It is fine in Oslo today.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens // 64 * 64
    prompt = llm._config.blueprint.tokenizer.apply_chat_template(messages, tools=TOOLS)
    assert second.usage.prompt_tokens == len(prompt) > 128


@pytest.mark.parametrize("streamed", [False, True])
def test_without_parallel_calls_the_turn_ends_with_its_first(remote, streamed):
    reply = answer(remote, streamed, user("both"), tools=TOOLS, parallel_tool_calls=False)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["get_weather"]
    assert reply.choices[0].finish_reason == "tool_calls"


def test_a_stream_has_the_role_once_and_usage_only_if_asked(remote, slow_steps):
    body = {"messages": user("sunny"), "stream": True}
    *chunks, done = remote.ok("/v1/chat/completions", body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert done == "[DONE]" and not any("usage" in chunk for chunk in chunks)
    assert [index for index, delta in enumerate(deltas) if "role" in delta] == [0]
    assert deltas[1]["reasoning_content"] and len({chunk["id"] for chunk in chunks}) == 1
    assert "".join(delta.get("content", "") for delta in deltas) == "It is fine in Oslo today."

    body["stream_options"] = {"include_usage": True}
    *chunks, usage, _ = remote.ok("/v1/chat/completions", body)
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 7)


@pytest.mark.parametrize(
    ("switch", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
    ],
)
def test_every_engines_thinking_switch(remote, switch, thinks):
    [choice] = remote.ok("/v1/chat/completions", {"messages": user("sunny"), **switch})["choices"]
    assert ("reasoning" in choice["message"]) == thinks
    assert choice["message"]["content"] == "It is fine in Oslo today."


def test_moonshots_keep_is_preserve_thinking(remote):
    past = {"role": "assistant", "content": "Hello", "reasoning_content": "12345"}
    body = {"messages": [*user("Hi"), past, *user("sunny")], "max_tokens": 1}
    dropped, kept = (
        remote.ok("/v1/chat/completions", body | switch)["usage"]["prompt_tokens"]
        for switch in ({}, {"thinking": {"type": "enabled", "keep": "all"}})
    )
    assert kept == dropped + 5


def test_a_chat_runs_to_the_end_of_the_context(remote):
    reply = answer(remote, False, user("Sing" + "." * 1800))
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


@pytest.mark.parametrize("streamed", [False, True])
def test_samples_with_log_probabilities(remote, streamed):
    reply = answer(remote, streamed, user("sunny"), n=3, logprobs=True, top_logprobs=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.completion_tokens == 3 * 7
    for choice in reply.choices:
        tokens = choice.logprobs.content
        spelled = b"".join(bytes(token.bytes) for token in tokens)
        assert spelled == b"Now I know.</think>It is fine in Oslo today.<|im_end|>"
        assert all([top.token for top in t.top_logprobs][:1] == [t.token] for t in tokens)
        assert all(t.logprob > -0.01 > t.top_logprobs[1].logprob for t in tokens)


def test_a_silent_stream_gets_heartbeats_that_add_nothing(remote, slow_steps, monkeypatch):
    monkeypatch.setattr("kdtree_jax.server.event_stream._HEARTBEAT_SECONDS", 0.01)
    body = {"messages": user("Weather?"), "tools": TOOLS, "stream": True}
    deltas = [
        chunk["choices"][0]["delta"] for chunk in remote.ok("/v1/chat/completions", body)[:-2]
    ]
    assert {} in deltas
    [call] = answer(remote, True, user("Weather?"), tools=TOOLS).choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Oslo"}'


def test_neutral_values_and_labels_are_accepted(remote):
    extras = {"best_of": 1, "user": "a", "modalities": ["text"], "audio": None, "tools": []}
    body = {"model": "alias", "messages": user("sunny"), "max_tokens": 2.0, "seed": -5, **extras}
    reply = remote.ok("/v1/chat/completions", body)
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (MODEL, 2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"best_of": 2}, "best_of is not supported"),
        ({"max_tokenz": 2}, "max_tokenz"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 129}, "n must be an integer from 1 to 128"),
        ({"stream": "false"}, "stream"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "0 to 20"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages"),
        ({"add_generation_prompt": False}, "only with continue_final_message"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "images"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [families.tool("a b")]}, "name"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"tool_choice": "required"}, "no tools"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "only one"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(remote, change, named):
    status, reply = remote.ask("/v1/chat/completions", {"messages": user("Hi")} | change)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert named in reply["error"]["message"]


def test_errors_that_clients_tell_apart(remote):
    with pytest.raises(openai.BadRequestError) as too_long:
        answer(remote, True, user("." * CONTEXT))
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=MODEL):
        remote.openai().chat.completions.create(model="gpt", messages=user("Hi"))
    assert [model.id for model in remote.openai().models.list()] == [MODEL, "alias"]
    assert [model.display_name for model in remote.anthropic().models.list()] == [MODEL, "alias"]
    assert remote.openai().models.retrieve(MODEL).max_model_len == CONTEXT

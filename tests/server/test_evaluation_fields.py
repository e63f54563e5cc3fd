"""The request fields that evaluations send, and the weights' version in replies."""

import pytest

from kdtree_jax import SamplingParams
from tests.support.servers import MODEL

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SUNNY = {"messages": [{"role": "user", "content": "Is it sunny?"}], "temperature": 0}
WEATHER = {"messages": [{"role": "user", "content": "The weather?"}], "temperature": 0}


def test_prompt_logprobs_have_vllms_shape_and_the_librarys_values(remote, llm):
    ids = remote.ok("/tokenize", {"prompt": "It is fine in zOslo today."})["tokens"]
    [ours] = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=20))
    body = {"prompt": ids, "max_tokens": 0, "prompt_logprobs": 2, "echo": True, "logprobs": 1}
    [choice] = remote.ok(TEXT, body)["choices"]
    first, *places = choice["prompt_logprobs"]
    assert first is None and places[0][str(ids[1])]["decoded_token"] == "fine in "
    expected = zip(ids[1:], ours.prompt_logprobs[1:], ours.prompt_top_logprobs[1:], strict=True)
    for place, (token_id, logprob, top) in zip(places, expected, strict=True):
        scores = {token_id: logprob} | dict(list(top.items())[:2])
        assert {int(key): each["logprob"] for key, each in place.items()} == pytest.approx(scores)
        assert next(iter(place)) == str(token_id)
        assert (place[str(token_id)]["rank"] == 1) == (token_id == next(iter(top)))
    assert len(choice["logprobs"]["top_logprobs"][1]) == 1  # the echo keeps its own count

    reply = remote.ok(CHAT, SUNNY | {"prompt_logprobs": 0, "n": 2, "return_token_ids": True})
    named = [list(place) for place in reply["prompt_logprobs"][1:]]
    assert named == [[str(token_id)] for token_id in reply["prompt_token_ids"][1:]]


def test_a_choice_follows_the_thought(remote):
    reply = remote.ok(CHAT, SUNNY | {"structured_outputs": {"choice": ["No.", "It is wet."]}})
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Now I know.", "It is wet.")


@pytest.mark.parametrize("field", ["include_stop_str_in_output", "no_stop_trim"])
def test_a_stop_string_can_stay(remote, field):
    body = {"prompt": "It is ", "temperature": 0, "stop": "in Os", field: True}
    assert remote.ok(TEXT, body)["choices"][0]["text"] == "fine in Os"


def test_a_prompt_that_is_too_long_can_be_truncated(remote):
    body = {"prompt": "x" * 99_999 + "It is fine in ", "temperature": 0, "echo": True}
    reply = remote.ok(TEXT, body | {"truncate_prompt_tokens": 2})
    assert reply["choices"][0]["text"] == "It is fine in Oslo today."
    assert reply["usage"]["prompt_tokens"] == 2


def test_every_protocol_closes_a_thought_at_its_budget_and_answers(remote):
    sing = [{"role": "user", "content": "Sing"}]
    chat = {"messages": sing, "temperature": 0, "max_tokens": 4}
    for field in {"thinking_token_budget": 1}, {"thinking": {"budget_tokens": 1}}:
        message = remote.ok(CHAT, chat | field)["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == ("I should ", "la-la-")

    thinking = {"type": "enabled", "budget_tokens": 1}
    thought, text = remote.ok("/v1/messages", chat | {"thinking": thinking})["content"]
    assert (thought["thinking"], text["text"]) == ("I should ", "la-la-")

    body = {"input": sing, "temperature": 0, "max_output_tokens": 4, "thinking_token_budget": 1}
    items = remote.ok("/v1/responses", body)["output"]
    assert [item["content"][0]["text"] for item in items] == ["I should ", "la-la-"]

    # Each prompt of a completion has its own thought, or none.
    prompts = ["Sing<think>", "Sing<think>I should ", "<think></think>It is "]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 2, "thinking_token_budget": 1}
    texts = [choice["text"] for choice in remote.ok(TEXT, body)["choices"]]
    assert texts == ["I should </think>", "</think>la-", "fine in Oslo "]


def test_every_protocol_names_the_weights(remote, llm):
    version = llm._client.status().weight_version
    spans = [{"version": version, "start": 0, "end": 2}]
    body = WEATHER | {"model": MODEL, "max_tokens": 2}
    reply = remote.ok(CHAT, body)
    assert reply["metadata"] == {"weight_version": version}
    assert reply["choices"][0]["weight_versions"] == spans
    assert remote.ok(CHAT, body | {"stream": True})[-2]["choices"][0]["weight_versions"] == spans
    body |= {"thinking": {"type": "adaptive"}}
    assert remote.ok("/v1/messages", body)["weight_versions"] == spans
    assert remote.ok("/v1/messages", body | {"stream": True})[-2]["weight_versions"] == spans
    response = remote.ok("/v1/responses", {"input": "Hi", "max_output_tokens": 2})
    assert response["weight_versions"] == spans


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot be streamed"),
        ({"prompt_logprobs": -1}, "prompt_logprobs must be an integer from 0 to 20"),
        ({"prompt_logprobs": 20, "prompt": [[1] * 2000] * 24}, "the limit is 1,000,000"),
        ({"truncate_prompt_tokens": 1, "truncation_side": "right"}, "truncation_side is not"),
        ({"structured_outputs": {"choice": ["a"]}, "regex": "a"}, "give only one of"),
    ],
)
def test_refusals(remote, fields, message):
    status, reply = remote.ask(TEXT, {"prompt": "a"} | fields)
    assert status == 400 and message in reply["error"]["message"]

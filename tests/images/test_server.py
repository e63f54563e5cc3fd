"""Images through the three chat endpoints, with the clients' own packages."""

import base64
import json
import threading

import anthropic
import openai
import pytest

from kdtree_jax import bench
from kdtree_jax.images import decoding
from kdtree_jax.server import preparers
from tests.support import oracles
from tests.support.seeing import PAD, data_url, part, picture, saved
from tests.support.servers import MODEL, serving

SCREEN = saved(picture(300, 190))  # of 77 tokens
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
COLOUR = {"enum": ["red", "blue"]}
ASK = [{"role": "user", "content": "Look."}]
# The weights are random, so a grammar makes the call and the answer.
OPENAI = {"model": MODEL, "temperature": 0, "reasoning_effort": "none", "max_tokens": 120}


@pytest.fixture
def remote(llm):
    with serving(llm._client, api_keys=("secret", "another")) as remote:
        yield remote


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def test_openais_package_finishes_a_tool_loop_whose_result_is_an_image(remote):
    create = remote.openai().chat.completions.create
    tools = [{"type": "function", "function": {"name": "look", "parameters": NOTHING}}]
    options = OPENAI | {"tools": tools, "parallel_tool_calls": False}
    [asked] = create(messages=ASK, tool_choice="required", **options).choices
    assert asked.finish_reason == "tool_calls"

    def answer(content):
        result = {
            "role": "tool",
            "tool_call_id": asked.message.tool_calls[0].id,
            "content": content,
        }
        form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}}
        options.update(tool_choice="none", response_format=form, logprobs=True)
        return create(messages=[*ASK, asked.message, result], **options)

    seen, other, blind = map(answer, [[part(SCREEN)], [part(picture(300, 190, 1))], ""])
    assert seen.choices[0].finish_reason == "stop"
    assert json.loads(seen.choices[0].message.content) in COLOUR["enum"]
    assert seen.usage.prompt_tokens == blind.usage.prompt_tokens + 77 + 8  # and the template's
    assert seen.choices[0].logprobs != other.choices[0].logprobs


def test_anthropics_package_finishes_a_tool_loop_whose_result_is_an_image(remote):
    api = remote.anthropic().messages
    options = {"model": MODEL, "tools": [{"name": "look", "input_schema": NOTHING}]}
    greedy = {"max_tokens": 120, "extra_body": {"temperature": 0}}
    forced = {"type": "any", "disable_parallel_tool_use": True}
    asked = api.create(messages=ASK, tool_choice=forced, **options, **greedy)
    assert asked.stop_reason == "tool_use"

    def history(content):
        result = {"type": "tool_result", "tool_use_id": asked.content[-1].id, "content": content}
        turns = {"assistant": asked.content, "user": [result]}
        return ASK + [{"role": role, "content": each} for role, each in turns.items()]

    options |= {"tool_choice": {"type": "none"}}
    form = {"format": {"type": "json_schema", "schema": COLOUR}}
    seen = api.create(messages=history([block(SCREEN)]), output_config=form, **options, **greedy)
    assert seen.stop_reason == "end_turn" and json.loads(seen.content[0].text) in COLOUR["enum"]
    counted, blind = (
        api.count_tokens(messages=history(c), **options) for c in ([block(SCREEN)], "")
    )
    used = seen.usage.input_tokens + (seen.usage.cache_read_input_tokens or 0)
    assert used == counted.input_tokens == blind.input_tokens + 77 + 8


def test_responses_and_tokenize_count_the_images_of_turns_and_results(remote):
    image = {"type": "input_image", "image_url": data_url(SCREEN)}

    def tokens(parts):
        items = [
            {"role": "user", "content": parts},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": parts},
        ]
        body = {"input": items, "max_output_tokens": 1, "temperature": 0}
        return remote.ok("/v1/responses", body)["usage"]["input_tokens"]

    assert tokens([image]) == tokens([]) + 2 * (77 + 8)
    messages = [{"role": "user", "content": [part(SCREEN)]}]
    assert remote.ok("/tokenize", {"messages": messages})["tokens"].count(PAD) == 77


def test_the_server_fetches_no_url_and_opens_no_path(remote, tmp_path, decodes):
    (path := tmp_path / "private.png").write_bytes(SCREEN)
    causes = {
        f"{remote.url}/health": "no URL is fetched",
        str(path): "the server opens no path",
        path.as_uri(): "the server opens no path",
    }
    for url, cause in causes.items():
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        with pytest.raises(openai.BadRequestError, match=cause):
            remote.openai().chat.completions.create(
                messages=[{"role": "user", "content": parts}], **OPENAI
            )
        ids = remote.ok("/tokenize", {"messages": [{"role": "tool", "content": parts}]})["tokens"]
        assert cause in remote.ok("/detokenize", {"tokens": ids})["prompt"]
    damaged = [*ASK, {"role": "user", "content": [block(SCREEN[:-999])]}]
    assert decodes == []
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[1\].content\[0\].* is damaged"):
        remote.anthropic().messages.count_tokens(model=MODEL, messages=damaged)


def test_an_image_is_decoded_in_a_worker_and_once_for_each_key(remote, monkeypatch):
    threads, decode = [], decoding.as_on_screen

    def watched(image):
        threads.append(threading.current_thread().name)
        return decode(image)

    monkeypatch.setattr(decoding, "as_on_screen", watched)
    messages = [{"role": "user", "content": [part(picture(300, 190, 7))]}]
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    for remote.key, decoded, cached in ("secret", 1, 0), ("secret", 1, 64), ("another", 2, 0):
        usage = remote.ok("/v1/chat/completions", body)["usage"]
        assert (len(threads), usage["prompt_tokens_details"]["cached_tokens"]) == (decoded, cached)
    assert all(name.startswith("kdtree-prepare") for name in threads)


def test_images_have_their_own_room_in_a_body_and_their_own_threads(llm):
    def body(content):
        return {"messages": [{"role": "user", "content": content}]}

    with serving(llm._client, max_body_bytes=20_000, max_image_bytes=300_000) as remote:
        assert remote.ask("/tokenize", body([part(SCREEN)]))[0] == 200
        assert remote.ask("/tokenize", body([part(SCREEN)] * 2))[0] == 413
        assert remote.ask("/tokenize", body("some words " * 2000))[0] == 413
        as_text = data_url(SCREEN)
        for route, fields in [
            ("/tokenize", body(as_text)),
            ("/tokenize", {"prompt": as_text}),
            ("/v1/completions", {"prompt": as_text, "truncate_prompt_tokens": 9}),
            ("/v1/chat/completions", body(as_text) | {"truncate_prompt_tokens": 9}),
            ("/v1/messages/count_tokens", body(as_text)),
        ]:
            assert remote.ask(route, fields)[0] == 413
    screenshots, words = (
        json.dumps(body(c)).encode() for c in ([part(SCREEN)] * 20, "a b " * 10**6)
    )
    assert preparers._lane_of(screenshots) is preparers._WITH_IMAGES
    assert preparers._lane_of(words) is preparers._HEAVY


def test_the_benchmark_runs_every_case(folder, capsys):
    oracles.require("transformers")
    flags = [
        *("--model", folder, "--text-layers", 1, "--mock-devices", 1, "--expert-sets", 0),
        *("--tensor-parallel-size", 1, "--max-model-len", 640, "--max-cache-tokens", 1280),
        *("--screen", 300, 190, "--screenshots", 2, "--turn-tokens", 50, "--repeats", 2),
    ]
    bench.main(["images", "--json", "--dtype", "float32", *map(str, flags)])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row for row in rows if row["result"] is None] == []
    cases = ["warm-up", "tower", "memory", "transformers", "chat", "text"]
    assert list(dict.fromkeys(row["case"] for row in rows)) == cases

"""Dropped connections, keys, limits, draining, health and metrics, on real sockets."""

import logging
import re
import socket
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.errors import UserError
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.server.listener import bind
from kdtree_jax.server.options import ServerOptions
from tests.support.engines import assert_nothing_is_left, held_after
from tests.support.servers import ENDLESS, MODEL, read, serving, wait_until

PATH = "/v1/completions"
SHORT = {"prompt": "It is "}
SONG = {"model": MODEL, "messages": [{"role": "user", "content": "Sing"}], "max_tokens": 2000}


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_slot_or_its_place(remote, slow_steps, stream):
    def endings():
        reasons = "abort", "length"
        return [remote.metric("request_success_total", finished_reason=each) for each in reasons]

    aborted, finished = endings()
    running = [remote.start(PATH, ENDLESS | {"stream": stream}) for _ in range(2)]
    wait_until(lambda: remote.load() == (2, 0))
    queued = remote.start(PATH, ENDLESS | {"stream": stream})
    wait_until(lambda: remote.load() == (2, 1))
    assert remote.metric("kv_cache_usage_perc") > 0
    for connection, load in zip([queued, *running], [(2, 0), (1, 0), (0, 0)], strict=True):
        connection.close()
        wait_until(lambda load=load: remote.load() == load)
    assert endings() == [aborted + 3, finished]
    assert remote.metric("kv_cache_usage_perc") == remote.server.service.places.taken == 0


def test_an_upload_that_is_cut_or_stalls_gives_its_place_back(remote, monkeypatch):
    places = remote.server.service.places
    promise = {"content-length": "100", "x-api-key": remote.key}
    with closing(remote.start(PATH, b"{", headers=promise)):
        wait_until(lambda: places.taken == 1)
    wait_until(lambda: places.taken == 0)
    monkeypatch.setattr("kdtree_jax.server.endpoint.UPLOAD_SECONDS", 0.05)
    assert (remote.ask(PATH, b"{", headers=promise)[0], places.taken) == (408, 0)


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(remote, monkeypatch):
    """Its client then leaves, so it never reaches the engine."""
    preparing, go = threading.Event(), threading.Event()
    prepare = InputProcessor.chat_request

    def slow(*arguments, **options):
        preparing.set()
        go.wait(60)
        return prepare(*arguments, **options)

    monkeypatch.setattr(InputProcessor, "chat_request", slow)
    service = remote.server.service
    with closing(remote.start("/v1/chat/completions", SONG)):
        preparing.wait(60)
        assert remote.ok(PATH, SHORT)["choices"][0]["text"] == "fine in Oslo today."
    wait_until(lambda: all(generation._error for generation in service.open))
    assert service.places.taken == 1  # or such clients could pile up work without a bound
    prompt_tokens = remote.metric("prompt_tokens_total")
    go.set()
    wait_until(lambda: not service.open)
    assert (remote.load(), remote.metric("prompt_tokens_total")) == ((0, 0), prompt_tokens)


def test_a_client_that_does_not_read_holds_no_slot_and_loses_nothing(remote):
    """The echoes fill the socket's buffers, and a stop string still ends each output."""
    service = remote.server.service
    body = {"prompt": "." * 1000 + "la-", "echo": True, "logprobs": 20, "n": 16, "stream": True}
    body |= {"max_tokens": 1000, "stop": "la-" * 20, "return_tokens_as_token_ids": True}
    generated = remote.metric("generation_tokens_total")
    with closing(remote.start(PATH, body)) as reader:
        wait_until(lambda: remote.metric("generation_tokens_total") == generated + 16 * 20)
        assert remote.ok(PATH, SHORT)["choices"][0]["text"] == "fine in Oslo today."
        wait_until(lambda: len(service.open) == 1 and remote.load() == (0, 0))
        assert service.places.taken == 0
        *chunks, _ = read(reader.getresponse())[1]
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 16 * 1021


def test_every_route_but_health_needs_the_key(remote):
    routes = [
        (method, route.path) for route in remote.server.app.routes for method in route.methods
    ]
    assert len(routes) >= 12
    wrong = {}, {"authorization": "Bearer secre"}, {"authorization": "secret"}, {"x-api-key": "é"}
    right = {"authorization": "bearer secret"}, {"x-api-key": "secret"}
    for method, path in [*routes, ("GET", "/nowhere"), ("GET", "/health/../metrics")]:
        for headers in *wrong, *right:
            status, _ = remote.ask(re.sub("{.*}", MODEL, path), method=method, headers=headers)
            assert (status == 401) == (headers in wrong and path != "/health"), (path, headers)


def test_an_unknown_route_is_an_error_in_openais_shape(remote):
    assert remote.ask("/v1/embeddings", {})[1]["error"]["message"].endswith("'/v1/embeddings'")
    assert (remote.ask("/docs")[0], remote.ask(PATH)[0]) == (404, 405)


def test_a_full_queue_is_a_503_at_once_and_a_large_body_a_413(llm):
    with serving(llm._client, max_queued_requests=1, max_body_bytes=200) as remote:
        with held_after(0):  # so the refusal cannot have waited for the engine
            accepted = remote.start(PATH, SHORT | {"n": 2})
            wait_until(lambda: remote.server.service.places.taken == 2)
            assert remote.ask(PATH, SHORT | {"n": 2})[0] == 503
            last = remote.start(PATH, SHORT)
            wait_until(lambda: remote.server.service.places.taken == 3)
            status, reply = remote.ask("/v1/messages", SONG)
            assert (status, reply["error"]["type"]) == (503, "overloaded_error")
            assert remote.ask("/health")[0] == 200
        assert [read(each.getresponse())[0] for each in (accepted, last)] == [200, 200]
        assert remote.ask(PATH, SHORT | {"n": 4})[0] == 400  # it could never fit
        assert remote.ask(PATH, {"prompt": "." * 200})[0] == 413
        assert remote.ask(PATH, iter([b" " * 150] * 2))[0] == 413  # of no stated length
        assert remote.ask(PATH, SHORT | {"n": 3})[0] == 200


def test_draining_refuses_new_requests_and_lets_running_ones_finish(llm):
    with serving(llm._client, drain_seconds=600) as remote:
        with held_after(2) as held:
            stream = remote.start(PATH, {"prompt": "la-", "max_tokens": 50, "stream": True})
            held.wait(60)
            remote.server.stop()
            assert remote.ask(PATH, SHORT)[0] == remote.ask("/health")[0] == 503
        *chunks, _ = read(stream.getresponse())[1]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "la-" * 50
        wait_until(lambda: not remote.thread.is_alive())


def test_at_the_deadline_every_kind_of_client_gets_an_error(llm, slow_steps):
    with serving(llm._client, drain_seconds=0) as remote:
        streams = [
            remote.openai().chat.completions.create(**SONG, stream=True),
            remote.openai().responses.create(model=MODEL, input="Sing", stream=True),
            remote.anthropic().messages.create(**SONG, stream=True),
        ]
        whole = remote.start(PATH, ENDLESS)
        wait_until(lambda: remote.load() == (2, 2))
        remote.server.stop()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="shut down"):
                list(stream)
        assert read(whole.getresponse())[0] == 503
    assert_nothing_is_left(llm)


def test_health_fails_without_progress_but_not_while_compiling(llm, monkeypatch):
    runner = llm._client.engine.loop.runner
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "kdtree_jax.server.health.time", SimpleNamespace(monotonic=lambda: clock.now)
    )

    def after_an_hour():
        health = remote.server.service.health
        health.look()
        clock.now += 3600
        health.look()
        return remote.ask("/health")[0]

    with serving(llm._client) as remote, ExitStack() as hold:
        assert after_an_hour() == 200  # idle
        held = hold.enter_context(held_after(0))
        request = remote.start(PATH, SHORT)
        held.wait(60)
        with monkeypatch.context() as patch:
            patch.setattr(runner, "compiling", True)
            assert after_an_hour() == 200
        assert after_an_hour() == remote.ask(PATH, SHORT)[0] == 503
        hold.close()
        assert read(request.getresponse())[0] == 200
        wait_until(lambda: remote.ask("/health")[0] == 200)


def test_a_failed_step_costs_only_its_requests_and_logs_no_prompt(remote, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError(f"while reading {private}")

    private = "my-diary"
    with monkeypatch.context() as patch, caplog.at_level(logging.DEBUG, "kdtree_jax"):
        patch.setattr(ModelRunner, "prefill", fail)
        assert remote.ask(PATH, {"prompt": private})[0] == 500
    assert "RuntimeError" in caplog.text
    assert private not in caplog.text and remote.key not in caplog.text
    assert remote.ask("/health")[0] == remote.ask(PATH, SHORT)[0] == 200


def test_the_server_ends_when_the_engine_dies(spare_client, monkeypatch):
    def die(*_):
        raise MemoryError("the device is gone")

    with serving(spare_client) as remote:
        service = remote.server.service
        monkeypatch.setattr(EngineLoop, "add", die)
        with monkeypatch.context() as patch:
            patch.setattr(type(service.health), "is_dead", False)  # so that there is time to ask
            status, reply = remote.ask(PATH, SHORT)
            assert status == 500 and "the device is gone" in reply["error"]["message"]
            assert remote.ask("/health") == (503, {"status": "unhealthy"})
        wait_until(lambda: not remote.thread.is_alive())
        assert "has died: MemoryError" in service.health.problem


def test_the_metrics_add_up(llm):
    llm.reset_prefix_cache()
    with serving(llm._client) as remote:
        for _ in range(2):
            remote.ok(PATH, {"prompt": "la-" * 70, "max_tokens": 41, "temperature": 0})

        def total(name, **labels):
            return remote.metric(f"{name}_total", **labels)

        assert total("prompt_tokens") == total("prefix_cache_queries") == 140
        assert (total("prefix_cache_hits"), total("generation_tokens")) == (64, 82)
        drafts, accepted = total("spec_decode_num_drafts"), total("spec_decode_num_accepted_tokens")
        assert drafts + accepted == 80 and accepted > drafts
        assert total("spec_decode_num_draft_tokens") == 3 * drafts
        by_depth = [total("spec_decode_num_accepted_tokens_per_pos", position=p) for p in "012"]
        assert sum(by_depth) == accepted and by_depth == sorted(by_depth, reverse=True)
        for histogram in "time_to_first_token_seconds", "e2e_request_latency_seconds":
            assert remote.metric(f"{histogram}_count", model_name=MODEL) == 2
        assert remote.metric("inter_token_latency_seconds_count") >= 2


def test_a_taken_port_and_an_empty_key_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="in use"):
        bind("127.0.0.1", taken.getsockname()[1])
    with pytest.raises(UserError, match="API key"):
        ServerOptions(api_key="")

"""Dropped connections, the queue, draining, health and metrics, on real sockets."""

import logging
import threading
from contextlib import ExitStack, closing
from itertools import islice
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.server import preparers
from kdtree_jax.version import __version__
from tests.support.engines import assert_nothing_is_left, held_after
from tests.support.servers import CITY, ENDLESS, MODEL, read, serving, wait_until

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
    queued = remote.start(PATH, ENDLESS | {"stream": stream, "regex": "(la-){999}"})
    wait_until(lambda: remote.load() == (2, 1))
    assert remote.metric("kv_cache_usage_perc") > 0
    for connection, load in zip([queued, *running], [(2, 0), (1, 0), (0, 0)], strict=True):
        connection.close()
        wait_until(lambda load=load: remote.load() == load)
    assert endings() == [aborted + 3, finished]
    assert remote.metric("kv_cache_usage_perc") == remote.server.service.places_taken == 0


def test_a_stream_opens_at_once_and_has_heartbeats_while_it_waits(remote, monkeypatch):
    monkeypatch.setattr("kdtree_jax.server.event_stream._HEARTBEAT_SECONDS", 0.01)
    bodies = {
        PATH: SHORT,
        "/v1/chat/completions": SONG | {"max_tokens": 1},
        "/v1/messages": SONG | {"max_tokens": 1},
        "/v1/responses": {"input": "Sing", "max_output_tokens": 1},
    }
    with held_after(0):
        links = [remote.start(path, body | {"stream": True}) for path, body in bodies.items()]
        streams = [link.getresponse() for link in links]
        for stream in streams:
            assert len(list(islice((x for x in stream if x.startswith(b"data: {")), 5))) == 5
    for stream in streams:
        assert b'"error":{' not in stream.read()


@pytest.fixture
def slow_chats(monkeypatch):
    """Chats wait in their threads until `go` is set. `started` has an item for each."""
    gate = SimpleNamespace(started=[], go=threading.Event())
    prepare = InputProcessor.chat_request

    def slow(*arguments, **options):
        gate.started.append(True)
        gate.go.wait(60)
        return prepare(*arguments, **options)

    monkeypatch.setattr(InputProcessor, "chat_request", slow)
    yield gate
    gate.go.set()


def test_slow_preparations_hold_up_no_other_request_and_end_with_their_clients(remote, slow_chats):
    """Of the 18 large ones, two never get a thread."""
    service = remote.server.service
    bodies = [SONG] * 9 + [SONG | {"user": "." * 2**17}] * 18
    links = [remote.start("/v1/chat/completions", body) for body in bodies]
    wait_until(lambda: (service.places_taken, len(slow_chats.started)) == (27, 25))
    assert remote.ok(PATH, SHORT)["choices"][0]["text"] == "fine in Oslo today."
    prompt_tokens = remote.metric("prompt_tokens_total")
    for link in links:
        link.close()
    wait_until(lambda: not service.open)
    slow_chats.go.set()
    wait_until(lambda: not service.preparers.is_busy)
    assert len(slow_chats.started) == 25
    assert (remote.load(), remote.metric("prompt_tokens_total")) == ((0, 0), prompt_tokens)


def test_a_heavy_body_waits_only_briefly_and_a_drain_waits_for_no_thread(
    llm, slow_chats, monkeypatch
):
    lanes = preparers._USUAL, preparers._HEAVY._replace(patience=0.05)
    monkeypatch.setattr(preparers, "_LANES", lanes)
    with serving(llm._client, drain_seconds=0) as remote:
        stuck = remote.start("/v1/chat/completions", SONG | {"user": "." * 2**21})
        wait_until(lambda: slow_chats.started)
        short_but_heavy = SONG | {"messages": [{}] * 30_000}
        assert remote.ask("/v1/messages", short_but_heavy)[0] == 503
        assert remote.ask(PATH, SHORT)[0] == 200
        remote.server.stop()
        assert read(stuck.getresponse())[1]["error"]["code"] == "shutting_down"
    assert remote.server.service.preparers.is_busy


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
        assert service.places_taken == 0
        *chunks, _ = read(reader.getresponse())[1]
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 16 * 1021


def test_an_unknown_route_is_an_error_in_openais_shape(remote):
    assert remote.ask("/v1/embeddings", {})[1]["error"]["message"].endswith("'/v1/embeddings'")
    assert (remote.ask("/redoc")[0], remote.ask(PATH)[0]) == (404, 405)


def test_a_full_queue_is_a_503_at_once_and_a_large_body_a_413(llm):
    with serving(llm._client, max_queued_requests=1, max_body_bytes=200) as remote:
        with held_after(0):  # so the refusal cannot have waited for the engine
            accepted = remote.start(PATH, SHORT | {"n": 2})
            wait_until(lambda: remote.server.service.places_taken == 2)
            assert remote.ask(PATH, SHORT | {"n": 2})[0] == 503
            last = remote.start(PATH, SHORT)
            wait_until(lambda: remote.server.service.places_taken == 3)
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

    def after_an_hour():
        health = remote.server.service.health
        health.look()
        health._last_progress -= 3600  # a patched clock would reach the shared server too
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


def test_the_metrics_add_up(llm, slow_steps):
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
        assert accepted <= total("spec_decode_num_draft_tokens") <= 3 * drafts
        by_depth = [total("spec_decode_num_accepted_tokens_per_pos", position=p) for p in "012"]
        assert sum(by_depth) == accepted and by_depth == sorted(by_depth, reverse=True)
        assert (total("gpu_prefix_cache_hits"), total("gpu_prefix_cache_queries")) == (64, 140)
        assert remote.metric("gpu_prefix_cache_hit_rate") == 64 / 140
        pages = str(llm._config.plan.pages)
        assert remote.metric("cache_config_info", block_size="64", num_gpu_blocks=pages) == 1
        assert remote.metric("cache_config_info", cache_dtype="auto") == 1

        def seconds(name):
            assert remote.metric(f"{name}_seconds_count", model_name=MODEL) == 2
            return remote.metric(f"{name}_seconds_sum")

        queue, prefill, decode, inference = (
            seconds(f"request_{each}_time") for each in ("queue", "prefill", "decode", "inference")
        )
        assert min(queue, prefill, decode) > 0 and prefill + decode == pytest.approx(inference)
        assert queue + prefill < seconds("time_to_first_token")
        assert seconds("time_to_first_token") + decode == pytest.approx(
            seconds("e2e_request_latency")
        )
        assert 40 * seconds("request_time_per_output_token") == pytest.approx(decode)
        assert remote.metric("inter_token_latency_seconds_count") >= 2


def test_draft_tokens_are_those_that_were_verified(llm):
    """No token of this answer came before it, so the ngram drafter's trees are bare roots."""
    with serving(llm._client) as remote:
        remote.ok(PATH, SHORT)
        assert remote.metric("spec_decode_num_drafts_total") == 3
        assert remote.metric("spec_decode_num_draft_tokens_total") == 0


def test_the_load_counts_outputs_that_run_or_wait(remote):
    with held_after(0):
        link = remote.start(PATH, SHORT | {"n": 3})
        wait_until(lambda: remote.ok("/load") == {"server_load": 3})
    assert read(link.getresponse())[0] == 200
    assert remote.ok("/load") == {"server_load": 0}
    assert remote.ok("/version") == {"version": __version__}


def test_render_gives_the_ids_that_would_run_and_runs_nothing(remote):
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
    chat = SONG | {"tools": [tool], "max_tokens": 1, "stream": True}
    prompt_tokens = remote.metric("prompt_tokens_total")
    rendered = remote.ok("/v1/chat/completions/render", chat)
    texts = remote.ok(f"{PATH}/render", {"prompt": ["It is ", [5, 6]], "n": 2})
    assert remote.metric("prompt_tokens_total") == prompt_tokens
    ran = remote.ok("/v1/chat/completions", chat | {"return_token_ids": True})
    assert rendered["token_ids"] == ran[0]["prompt_token_ids"]
    assert {"temperature": 0.6, "max_tokens": 1}.items() <= rendered["sampling_params"].items()
    ids = remote.ok("/tokenize", SHORT)["tokens"]
    assert [each["token_ids"] for each in texts] == [ids, [5, 6]]

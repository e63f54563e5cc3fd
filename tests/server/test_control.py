"""The control routes, as a trainer calls them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kdtree_jax import LLM
from kdtree_jax.errors import UserError
from kdtree_jax.loading import huggingface
from kdtree_jax.server.options import ServerOptions
from tests.support.engines import arrival, assert_nothing_is_left
from tests.support.servers import ENDLESS, Remote, read, serving, wait_until

TEXT, UPDATE = "/v1/completions", "/update_weights_from_disk"
SINGING = ENDLESS | {"temperature": 0}
# Longer than a page, so that a stale one could be found.
PROBE = {"prompt": "x" * 70 + "It is ", "temperature": 0, "max_tokens": 3, "logprobs": 1}


@pytest.fixture(scope="module")
def servers(llm):
    with serving(llm._client, api_keys=("secret",), admin_key="admin") as user:
        yield user, Remote(user.port, "admin")


@pytest.fixture
def user(servers):
    return servers[0]


@pytest.fixture
def admin(servers, llm, scripted_folder):
    yield servers[1]
    llm.pause("abort")
    llm.update_weights(scripted_folder)
    llm.resume()
    assert_nothing_is_left(llm)


@pytest.fixture
def pool(admin):
    with ThreadPoolExecutor(4) as pool:
        yield pool
        admin.ok("/abort_requests", {})


@pytest.fixture(scope="module")
def trained(scripted_folder, llm, tmp_path_factory):
    """After "la-" it says "It is ", and it is less sure of everything."""
    folder = shutil.copytree(scripted_folder, tmp_path_factory.mktemp("trained") / "model")
    [la], [it_is] = map(llm._config.blueprint.tokenizer.encode, ("la-", "It is "))
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        if "lm_head.weight" in tensors:
            tensors["lm_head.weight"] *= np.float32(0.25)
            tensors["lm_head.weight"][it_is, la] = 1
            save_file(tensors, shard)
    return folder


def answer(remote):
    reply = remote.ok(TEXT, PROBE)
    [choice] = reply["choices"]
    return choice["text"], choice["logprobs"], reply["usage"]["prompt_tokens_details"]


def singing(user, pool, body=SINGING, **options):
    """A request that has some tokens, and would go on for long."""
    before = user.metric("generation_tokens_total")
    reply = pool.submit(user.ask, TEXT, body, **options)
    wait_until(lambda: user.metric("generation_tokens_total") > before)
    return reply


def test_only_the_admin_key_opens_the_control_routes_and_it_opens_no_other(user, admin, remote):
    def routes_of(server):
        routes = server.server.app.routes
        return {(route.path, method) for route in routes for method in route.methods}

    controls = routes_of(user) - routes_of(remote)
    named = "/pause /resume /update_weights_from_disk /reset_prefix_cache /abort_request"
    assert {(path, "POST") for path in named.split()} <= controls
    client = user.server.service.client
    with serving(client) as keyless, serving(client, admin_key="admin") as admin_only:
        for path, method in controls:
            refusers = user, Remote(user.port), Remote(user.port, "admi"), admin_only
            assert [each.ask(path, method=method)[0] for each in refusers] == [401] * 4, path
            for absent in remote, Remote(keyless.port, "admin"):
                assert absent.ask(path, method=method)[0] == 404, path
        assert admin_only.ask("/v1/models")[0] == 200
    assert admin.ok("/is_paused") == {"is_paused": False}
    for path, method in routes_of(remote) - {("/health", "GET"), ("/health", "HEAD")}:
        assert path == "/ping" or admin.ask(path, method=method)[0] == 401, path
    assert {path for path, _ in controls} < user.ok("/openapi.json")["paths"].keys()


@pytest.mark.parametrize("key", ["", "two words", "secret"])
def test_an_admin_key_that_guards_nothing_is_refused(key):
    with pytest.raises(UserError, match="admin key"):
        ServerOptions(api_keys=("secret",), admin_key=key)


def test_after_an_update_outputs_equal_a_new_servers(user, admin, trained):
    old = answer(user)
    assert answer(user)[2] == {"cached_tokens": 64}
    reply = admin.ok(UPDATE, {"model_path": str(trained), "weight_version": "step-1"})
    assert reply["success"] and reply["weight_version"] == "step-1"
    assert admin.ok("/weight_info") == {"weight_version": "step-1"}
    options = {"dtype": "float32", "tensor_parallel_size": 1, "tree_budget": 3, "max_num_seqs": 2}
    with LLM(trained, **options) as new, serving(new._client) as new_server:
        vars(new._config.buckets)["batch_for"] = lambda rows: 2
        assert answer(user) == answer(new_server) != old
    assert user.ok(TEXT, PROBE)["metadata"] == {"weight_version": "step-1"}


@pytest.mark.parametrize(
    ("pause", "body", "resume"),
    [
        ("/pause?mode=keep&clear_cache=false", b"", "/resume"),
        ("/pause_generation", {"mode": "in_place"}, "/continue_generation"),
    ],
)
def test_a_paused_rollout_continues_on_the_new_weights(
    pause, body, resume, user, admin, pool, trained, slow_steps
):
    old = admin.ok("/weight_info")["weight_version"]
    rollout = singing(user, pool)
    admin.ok(pause, body)
    assert admin.ok("/is_paused") == {"is_paused": True}
    update = admin.ok(UPDATE, {"model_path": str(trained)})
    assert update["num_paused_requests"] == 1 and not rollout.done()
    admin.ok(resume, b"")
    [choice] = rollout.result()[1]["choices"]
    cut = choice["text"].count("la-")
    assert choice["text"] == "la-" * cut + "It is fine in Oslo today."
    assert choice["weight_versions"] == [
        {"version": old, "start": 0, "end": cut},
        {"version": update["weight_version"], "start": cut, "end": cut + 5},
    ]


def test_a_pause_aborts_by_default_on_every_protocol(user, admin, pool, slow_steps):
    running = singing(user, pool)
    admin.ok("/pause?mode=keep", b"")
    turns = [{"role": "user", "content": "Sing"}]
    bodies = {
        TEXT: PROBE | {"echo": True, "prompt_logprobs": 1},
        "/v1/messages": {"messages": turns},
        "/v1/responses": {"input": turns, "stream": True},
    }
    queued = [pool.submit(user.ok, *each) for each in bodies.items()]
    wait_until(lambda: user.load() == (0, 4))
    assert user.ask("/health")[0] == 200
    admin.ok("/pause", b"")
    [choice] = running.result()[1]["choices"]
    assert choice["finish_reason"] == "abort" and choice["text"].startswith("la-")
    text, message, events = (each.result() for each in queued)
    assert text["choices"][0]["text"] == PROBE["prompt"]
    assert set(text["choices"][0]["prompt_logprobs"]) == {None}
    assert (message["stop_reason"], message["content"]) == ("pause_turn", [])
    assert events[-1]["type"] == "response.incomplete"


def test_a_pause_may_wait(user, admin, pool, slow_steps):
    rollout = singing(user, pool, SINGING | {"max_tokens": 40})
    admin.ok("/pause?wait_for_inflight_requests=true", b"")
    assert rollout.result()[1]["choices"][0]["text"] == "la-" * 40


def test_a_request_is_aborted_by_any_of_its_ids_and_no_other_is(user, admin, pool, slow_steps):
    bystander = singing(user, pool)
    headers = {"authorization": "Bearer secret", "x-request-id": "header"}
    for abort in {"rid": "header"}, {"rid": "label"}, None:
        body = {"messages": [{"role": "user", "content": "Sing"}], "stream": True, "rid": "label"}
        with closing(user.start("/v1/chat/completions", body, headers=headers)) as connection:
            response = connection.getresponse()
            reply_id = response.readline().decode().split('"')[3]
            call = (
                ("/abort_request", abort)
                if abort
                else ("/abort_requests", {"request_ids": [reply_id]})
            )
            assert admin.ok(*call)["aborted"] == 1
            *_, last, done = read(response)[1]
        assert (last["choices"][0]["finish_reason"], done) == ("abort", "[DONE]")
    assert admin.ok("/abort_request", {"rid": "unknown"})["aborted"] == 0 and not bystander.done()
    assert admin.ok("/abort_request", {"abort_all": True})["aborted"] == 1
    assert bystander.result()[1]["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/flush_cache", "/pause?clear_cache=true"])
def test_the_prefix_cache_is_emptied(path, user, admin):
    answer(user)
    admin.ok(path, b"")
    admin.ok("/resume", b"")
    assert [answer(user)[2]["cached_tokens"] for _ in range(2)] == [0, 64]


def test_an_update_that_fails_its_checks_costs_nothing(
    user, admin, pool, trained, tmp_path, slow_steps
):
    before, rollout = admin.ok("/weight_info"), singing(user, pool)
    torn = shutil.copytree(trained, tmp_path / "torn")
    shard = sorted(torn.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-9])
    causes = {
        torn: shard.name,
        tmp_path / "absent": "is not a folder",
        "~no such user/step-1": "is not a folder",
        tmp_path / ("a" * 300): "File name too long",
    }
    for path, cause in causes.items():
        body = {"model_path": str(path), "abort_all_requests": True, "keep_pause": True}
        status, reply = admin.ask(UPDATE, body)
        assert (status, reply["success"]) == (400, False) and cause in reply["message"]
    assert admin.ok("/weight_info") == before and not rollout.done()
    assert user.ok(TEXT, SINGING | {"max_tokens": 2})["choices"][0]["text"] == "la-la-"

    admin.ok(UPDATE, body | {"model_path": str(trained)})
    assert rollout.result()[1]["choices"][0]["finish_reason"] == "abort"
    assert admin.ok("/is_paused") == {"is_paused": True}


def test_a_mixed_model_serves_nobody_until_an_update_repairs_it(
    user, admin, pool, trained, monkeypatch
):
    arrays = huggingface.HuggingFaceReader.arrays
    queued = []

    def failing(reader, only=None):
        if only is None:
            yield next(arrays(reader))
            queued.append(pool.submit(user.ask, TEXT, PROBE))
            wait_until(lambda: user.ok("/load")["server_load"])
            raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(huggingface.HuggingFaceReader, "arrays", failing)
        status, reply = admin.ask(UPDATE, {"model_path": str(trained)})
    assert status == 500 and "the disk is gone; update_weights failed midway" in reply["message"]
    assert queued[0].result()[0] == user.ask(TEXT, PROBE)[0] == user.ask("/health")[0] == 503
    assert admin.ask("/resume", b"")[0] == 409
    admin.ok(UPDATE, {"model_path": str(trained)})
    assert user.ok(TEXT, SINGING)["choices"][0]["text"] == "It is fine in Oslo today."


@pytest.mark.parametrize(("now", "status"), [(False, 200), (True, 503)])
def test_a_drain_waits_for_a_control_call_as_for_any_request(now, status, llm):
    may_end = threading.Event()
    engine = llm._client.engine
    with serving(llm._client, admin_key="admin") as server, ExitStack() as stack:
        stack.callback(may_end.set)
        engine.run_task("a long update", lambda _: may_end.wait())
        with arrival(engine.inbox):
            link = stack.enter_context(closing(Remote(server.port, "admin").start("/flush_cache")))
        assert server.server.service.open
        server.server.stop(now=now)
        if not now:
            may_end.set()
        assert read(link.getresponse())[0] == status


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/pause?mode=kept", b"", "mode: Input should be"),
        ("/pause?mod=keep", b"", "the field 'mod' is not supported"),
        ("/pause?mode=keep", {"mode": "wait"}, "in both the query and the body"),
        ("/pause?mode=keep&wait_for_inflight_requests=1", b"", "contradicts"),
        ("/pause", b"[]", "must be a JSON object"),
        ("/abort_request", {}, "give rid"),
        (UPDATE, {}, "give model_path"),
        (UPDATE, {"model_path": "a", "load_format": "dummy"}, "load_format is not supported"),
        (UPDATE, {"draft_model_path": "a"}, "no drafter with weights"),
    ],
)
def test_a_bad_call_is_named_and_pauses_nothing(path, body, message, servers):
    status, reply = servers[1].ask(path, body)
    assert status == 400 and message in reply["error"]["message"]
    assert servers[1].ok("/is_paused") == {"is_paused": False}

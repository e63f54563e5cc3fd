"""Keys, and whose cached pages a request may find."""

import re

import pytest

from tests.support.servers import MODEL, serving

TEXT = "la-" * 70  # a page and a bit
TURNS = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
    "/v1/messages": {"messages": TURNS, "max_tokens": 1},
}
OPEN = "/health", "/ping"
KEY = {"authorization": "Bearer secret"}


def hits(remote, path, headers, fields):
    status, reply = remote.ask(path, BODIES[path] | fields, headers=headers)
    assert status == 200, reply
    return re.search(r"'cache(d_tokens|_read_input_tokens)': (\d+)", str(reply))[2] != "0"


def test_every_route_but_health_needs_a_key(remote):
    routes = [
        (method, route.path) for route in remote.server.app.routes for method in route.methods
    ]
    assert len(routes) >= 12
    wrong = {}, {"authorization": "Bearer secre"}, {"authorization": "secret"}, {"x-api-key": "é"}
    right = {"authorization": "bearer secret"}, {"x-api-key": "another"}
    for method, path in [*routes, ("GET", "/nowhere"), ("GET", "/health/../metrics")]:
        for headers in *wrong, *right:
            status, _ = remote.ask(re.sub("{.*}", MODEL, path), method=method, headers=headers)
            assert (status == 401) == (headers in wrong and path not in OPEN), (path, headers)


def test_open_metrics_opens_the_metrics_and_the_load_alone(llm):
    with serving(llm._client, api_keys=("secret",), open_metrics=True) as remote:
        paths = {route.path for route in remote.server.app.routes}
        opened = {path for path in paths if remote.ask(path, headers={})[0] != 401}
    assert opened == {*OPEN, "/metrics", "/load"}


@pytest.mark.parametrize("path", BODIES)
def test_pages_are_shared_only_under_one_credential_end_user_and_salt(remote, path):
    labels = [{"metadata": {"user_id": "ann"}}, {"metadata": {"user_id": "bob"}}]
    if path != "/v1/messages":
        labels += {"user": "ann"}, {"safety_identifier": "bob"}
        labels += [{"user": "ann", "safety_identifier": "bob"}]
    callers = [
        (KEY, {}),
        ({"x-api-key": "another"}, {}),
        (KEY | {"x-api-key": "a user's, passed on by a proxy"}, {}),
        (KEY, {"cache_salt": "ann"}),
        ({"x-api-key": "another"}, {"cache_salt": "ann"}),
        *((KEY, label) for label in labels),
    ]
    for caller in callers:
        assert [hits(remote, path, *caller) for _ in range(2)] == [False, True], caller


def test_a_key_is_the_same_in_either_header(remote):
    forms = KEY, {"x-api-key": "secret"}, KEY | {"x-api-key": "secret"}
    assert [hits(remote, "/v1/completions", each, {}) for each in forms] == [False, True, True]


@pytest.mark.parametrize("shared", [False, True])
def test_credentials_count_on_a_server_without_keys_unless_it_shares(llm, shared):
    llm.reset_prefix_cache()
    others = [(KEY, {}), ({"authorization": "Basic YQ=="}, {}), ({}, {"user": "ann"})]
    with serving(llm._client, share_prefix_cache=shared) as remote:
        assert not hits(remote, "/v1/completions", {}, {})
        assert [hits(remote, "/v1/completions", *caller) for caller in others] == [shared] * 3
        assert not hits(remote, "/v1/completions", {}, {"cache_salt": "ann"})

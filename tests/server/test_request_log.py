"""Requests' ids, and their lines in the log."""

import json
import logging
import os
import re
from contextlib import closing

import pytest

from kdtree_jax.cli.log import BackgroundHandler
from kdtree_jax.errors import UserError
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.app import POSTS
from kdtree_jax.server.errors import as_http_error
from tests.support import scripted_model
from tests.support.servers import CITY, ENDLESS, MODEL, wait_until

PATH = "/v1/completions"
LOGGER = "kdtree_jax.server.request_log"


@pytest.fixture
def line_of(remote, caplog):
    """Sends a request, and gives the one line that has its id."""
    caplog.set_level(logging.INFO, LOGGER)

    def line_of(*request, reads=True, **options):
        with closing(remote.start(*request, **options)) as link, link.getresponse() as response:
            response.read(None if reads else 1)
        prefix = response.getheader("x-request-id") + " "
        wait_until(lambda: any(line.startswith(prefix) for line in caplog.messages))
        [line] = (line for line in caplog.messages if line.startswith(prefix))
        return line.removeprefix(prefix)

    return line_of


def test_an_id_is_echoed_or_made(remote):
    def id_for(given):
        with closing(remote.start("/version", headers={"X-Request-Id": given})) as link:
            return link.getresponse().getheader("x-request-id")

    assert id_for("trace-7/a") == "trace-7/a"
    made = [id_for(unusable) for unusable in ("", "a b", "\x1b[2J", "a" * 201)]
    assert len(set(made)) == 4 and all(re.fullmatch("req_[0-9a-f]{24}", each) for each in made)
    turns = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert remote.openai().chat.completions.create(**turns)._request_id.startswith("req_")
    assert remote.anthropic().messages.create(**turns)._request_id.startswith("req_")


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_route_status_counts_and_times(line_of, stream):
    body = {"prompt": "la-" * 70, "max_tokens": 5, "stream": stream}
    for cached in 0, 64:
        counts = rf"prompt=70 cached={cached} output=5 rounds=\d finish=length"
        times = r"queue=(\S+) first_token=(\S+) total=(\S+)"
        match = re.fullmatch(f"POST {PATH} 200 {counts} {times}", line_of(PATH, body))
        assert list(map(float, match.groups())) == sorted(map(float, match.groups()))


def test_a_stream_that_is_dropped_says_so(line_of, slow_steps):
    line = line_of(PATH, ENDLESS | {"stream": True}, reads=False)
    assert re.search(' 499 .* finish=abort .*cause="the client closed the connection"', line)


def test_every_refusal_has_its_cause_and_probes_have_no_line(remote, line_of, caplog):
    def refusal(*request, **options):
        return re.sub(r" total=\S+", "", line_of(*request, **options))

    assert remote.ok("/health") and remote.ok("/metrics")
    assert refusal("/secret/v1/models?key=secret", headers={"x-api-key": "wrong"}) == (
        'GET /.../v1/models 401 cause="the API key is missing or wrong"'
    )
    assert refusal("/v1/embeddings", {}) == 'POST /v1/embeddings 404 cause="there is no POST ..."'
    assert refusal(PATH, {"prompt": "a", "top_p": "mine"}).endswith(
        '400 cause="top_p must be a number from 0 to 1"'
    )
    assert "400 cause=\"the field 'safeguards' is not" in refusal(
        PATH, {"safeguards": 1, **ENDLESS}
    )
    assert "prompt is too long: the prompt has 3000 tokens" in refusal(PATH, {"prompt": [1] * 3000})
    assert "/health" not in caplog.text and "/metrics" not in caplog.text


def test_a_key_in_the_wrong_place_stays_out_of_the_log(remote, line_of, caplog):
    assert "404 " in line_of(PATH, {"model": "secret", "prompt": "a"})
    assert "400 " in line_of(PATH, {"secret": 1, "prompt": "a"})
    remote.ask("/version", headers={"x-api-key": "secret", "x-request-id": "another-17"})
    wait_until(lambda: "...-17 GET /version 200" in caplog.text)
    assert not re.search("secret|another", caplog.text)


def _with_each_value_replaced(value, new):
    yield new
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: each} for each in _with_each_value_replaced(item, new))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for each in _with_each_value_replaced(item, new):
                yield [*value[:index], each, *value[index + 1 :]]


def test_no_cause_repeats_what_the_caller_sent(scripted_folder):
    model = scripted_model.served(scripted_folder)
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x"}]
    bodies = {
        PATH: {"model": "m", "prompt": ["a"], "stop": ["a"], "regex": "a", "logit_bias": {"1": 1}},
        "/v1/chat/completions": {
            "messages": turns + past,
            "tools": [{"function": {"name": "f", "strict": True, "parameters": CITY}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"thinking": True},
        },
        "/v1/messages": {"system": "a", "messages": turns, "thinking": {"type": "enabled"}},
        "/v1/responses": {"input": [{"type": "message", "role": "user", "content": "a"}]},
    }
    secrets = '(diary: it\'s "diary" ' * 9, ["diary", 7654321], {"type": "diary"}
    quoted = 0
    for path, body in bodies.items():
        for changed in (each for new in secrets for each in _with_each_value_replaced(body, new)):
            try:
                parsed = POSTS[path].parse(json.dumps(changed).encode())
                model.check_name(parsed.model)
                parsed.prepare(model)
            except Exception as failure:
                error = as_http_error(failure)
                quoted += "diary" in error.message
                assert error.cause and not re.search("diary|7654321", error.cause), error.message
    assert quoted > 50


def test_a_templates_own_complaint_stays_out_of_the_log(scripted_folder):
    template = "{{ raise_exception(messages[0].content) if messages | length > 2 }}"
    model = scripted_model.served(scripted_folder, chat_template=template)
    with pytest.raises(UserError) as refusal:
        ChatBody(messages=[{"role": "user", "content": "a"}] * 3).prepare(model)
    assert as_http_error(refusal.value).cause == "the chat template in chat_template failed"


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_what_it_dropped(monkeypatch):
    monkeypatch.setattr("kdtree_jax.cli.log._MOST_UNWRITTEN_LINES", 5)
    reader, writer = os.pipe()
    handler = BackgroundHandler(writer)
    more_than_a_pipe_holds = logging.makeLogRecord({"msg": "." * 2**21})
    handler.handle(more_than_a_pipe_holds)
    wait_until(handler._lines.empty)  # so the writer is stuck in that line
    for _ in range(19):
        handler.handle(logging.makeLogRecord({"msg": "..."}))
    with os.fdopen(reader) as pipe:
        assert all(pipe.readline().endswith("...\n") for _ in range(6))
        handler.handle(logging.makeLogRecord({"msg": "last"}))
        assert pipe.readline().startswith("14 lines were dropped")
        assert pipe.readline().endswith(" last\n")
    os.close(writer)

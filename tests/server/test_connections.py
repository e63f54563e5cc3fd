"""What a client can hold or cost before it has sent a whole request."""

import json
import socket
from contextlib import closing, suppress

import pytest

from tests.support.servers import read, serving, wait_until

PATH = "/v1/completions"
SHORT = {"prompt": "It is "}
POST = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: secret\r\n"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n"


def until_closed(remote, *pieces):
    """All that the server sends. It must close the connection."""
    received = b""
    with socket.create_connection(("127.0.0.1", remote.port), timeout=20) as link:
        with suppress(ConnectionError):
            for piece in pieces:
                link.sendall(piece)
        with suppress(ConnectionError):
            while more := link.recv(2**16):
                received += more
    return received


def test_a_request_that_offers_http2_keeps_its_body(remote, caplog):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    _, reply = remote.ask(PATH, SHORT, headers=offer | {"x-api-key": remote.key})
    assert (reply["choices"][0]["text"], caplog.text) == ("fine in Oslo today.", "")


@pytest.mark.parametrize(
    "start", [b"GET /", POST + b"x: ", CHUNKED + b"0\r\nx: "], ids=["URL", "header", "trailer"]
)
def test_a_head_has_a_limit(remote, start, caplog):
    reply = until_closed(remote, start, *[b"a" * 2**16] * 64)
    assert reply == b"" or reply.startswith(b"HTTP/1.1 400")
    wait_until(lambda: not remote.server.service.open)
    assert "Traceback" not in caplog.text


def test_a_body_may_come_in_chunks_but_not_in_countless_tiny_ones(remote, caplog):
    body = json.dumps(SHORT).encode()
    chunks = [bytes([each]) for each in body] + [b" " * 256] * 3000
    assert remote.ask(PATH, iter(chunks))[0] == 200
    assert until_closed(remote, CHUNKED + b"1\r\n \r\n" * 3000).startswith(b"HTTP/1.1 400")
    wait_until(lambda: not remote.server.service.open)
    assert "Traceback" not in caplog.text


def test_a_connection_that_sends_no_whole_head_is_closed(remote, monkeypatch):
    monkeypatch.setattr("kdtree_jax.server.connection._HEAD_SECONDS", 0.2)
    health = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
    with socket.create_connection(("127.0.0.1", remote.port), timeout=20) as kept:
        kept.sendall(health)
        assert until_closed(remote) == until_closed(remote, POST) == b""
        assert kept.recv(2**16).startswith(b"HTTP/1.1 200")
        kept.sendall(health)  # an idle one that has had a reply is kept far longer
        assert kept.recv(2**16).startswith(b"HTTP/1.1 200")
        kept.sendall(POST)
        while kept.recv(2**16):
            pass


def test_an_upload_that_is_cut_or_stalls_leaves_nothing(remote, monkeypatch):
    service = remote.server.service
    promise = {"content-length": "100", "x-api-key": remote.key}
    with closing(remote.start(PATH, b"{", headers=promise)):
        wait_until(lambda: service.uploads.sizes)
    wait_until(lambda: not service.open)
    monkeypatch.setattr("kdtree_jax.server.uploads._UPLOAD_SECONDS", 0.05)
    assert (remote.ask(PATH, b"{", headers=promise)[0], service.uploads.sizes) == (408, {})


def test_stalled_uploads_keep_nobody_out_and_the_oldest_make_room(llm):
    with serving(llm._client, max_queued_requests=0, max_body_bytes=100) as remote:
        stalled = []
        for count in range(1, 33):
            stalled.append(remote.start(PATH, b" " * 100, headers={"content-length": "101"}))
            wait_until(lambda count=count: len(remote.server.service.uploads.sizes) == count)
        assert remote.ask(PATH, SHORT)[0] == 200
        assert read(stalled[0].getresponse())[0] == 503
        assert len(remote.server.service.uploads.sizes) == 31

"""HTTP/1.1 connections, with limits on what a client can hold or cost before it has a request."""

import asyncio
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than clients and proxies keep an idle connection, so that we never close one under them.
KEEP_ALIVE_SECONDS = 620
_HEAD_SECONDS = 30  # for a request's line and headers
_MAX_HEAD_BYTES = 64 * 2**10
_FAREWELL_SECONDS = 2  # for clients to read the last event, once the server shuts down
# Each chunk of a chunked body costs the event loop as much as thousands of bytes do.
_FREE_CHUNKS = 2048
_BYTES_FOR_ANOTHER_CHUNK = 256


def http_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_Connection,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may hold a key
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FAREWELL_SECONDS,
    )


class _Parser(h11.Connection):
    """Unlike httptools, h11 limits headers, and keeps the body of a request that offers HTTP/2."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, _MAX_HEAD_BYTES)
        self._chunks_left = 0.0

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._chunks_left = _FREE_CHUNKS
        elif isinstance(event, h11.Data):
            earned = len(event.data) / _BYTES_FOR_ANOTHER_CHUNK
            self._chunks_left = min(self._chunks_left + earned - event.chunk_start, _FREE_CHUNKS)
            if self._chunks_left < 0:
                raise h11.RemoteProtocolError("the body's chunks are too small")
        return event


class _Connection(H11Protocol):
    """uvicorn times only the silence after a reply, so a client could stall at any other point."""

    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.conn = _Parser()
        super().connection_made(transport)
        self._time_the_head()

    def handle_events(self) -> None:
        super().handle_events()
        if self.timeout_keep_alive_task is None:
            self._time_the_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timing()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own fails if a reply has begun, or if the application sends one later."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def _should_upgrade(self) -> bool:
        return False  # and without uvicorn's warning for each request that offers it

    def _time_the_head(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_timing()
        elif self._head_deadline is None:
            self._head_deadline = self.loop.call_later(_HEAD_SECONDS, self.transport.close)

    def _stop_timing(self) -> None:
        if self._head_deadline is not None:
            self._head_deadline.cancel()
            self._head_deadline = None

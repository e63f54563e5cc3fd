"""A reply as server-sent events."""

import asyncio
import time
from contextlib import suppress

from starlette.types import Send

from kdtree_jax.client.async_submission import AsyncSubmission
from kdtree_jax.server.api.reply import Reply
from kdtree_jax.server.errors import HttpError

# Clients give up on a silent stream. There is nothing to say in the queue, during prefill, and
# while a tool call is written, since that is sent only when it is whole.
_HEARTBEAT_SECONDS = 10
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._reply: Reply | None = None
        self._last_sent = time.monotonic()

    @property
    def is_open(self) -> bool:
        """Whether the status has been sent."""
        return self._reply is not None

    async def run(self, submission: AsyncSubmission, reply: Reply) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._reply = reply
        await self._write(reply.opening())
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds_to_heartbeat):
                    await submission.wait()
            is_last = submission.has_finished()
            updates = [update for choice in reply.choices if (update := choice.take())]
            if reply.is_bulky:
                events = await asyncio.to_thread(reply.render, updates)
            else:
                events = reply.render(updates)
            if is_last:
                return await self._write(events + reply.ending(), is_last=True)
            if events or self._seconds_to_heartbeat <= 0:
                await self._write(events or reply.heartbeat())

    async def fail(self, error: HttpError) -> None:
        """Ends with an event, since clients take a stream that is cut for a whole one."""
        assert self._reply is not None
        await self._write(self._reply.failure(error), is_last=True)

    @property
    def _seconds_to_heartbeat(self) -> float:
        return self._last_sent + _HEARTBEAT_SECONDS - time.monotonic()

    async def _write(self, events: str, *, is_last: bool = False) -> None:
        body = events.encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._last_sent = time.monotonic()

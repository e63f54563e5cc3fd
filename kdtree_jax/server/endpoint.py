"""The path of every POST request: admit it, read it, prepare it in a thread, run it and reply."""

import asyncio
import time
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kdtree_jax.server.api.body import Body
from kdtree_jax.server.api.reply import Reply, to_json, to_json_in_pieces
from kdtree_jax.server.errors import HttpError, as_http_error, client_left
from kdtree_jax.server.generation import Generation
from kdtree_jax.server.service import Service

ANTHROPIC_PATH = "/v1/messages"
UPLOAD_SECONDS = 60
# A tool call is sent only when it is whole, and clients give up on a stream that stays silent.
HEARTBEAT_SECONDS = 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(path: str, error: HttpError) -> Response:
    shaped = error.as_anthropic() if path.startswith(ANTHROPIC_PATH) else error.as_openai()
    return json_response(shaped, error.status)


class Endpoint:
    """An ASGI application. Nothing that grows with a prompt runs in the event loop."""

    def __init__(self, service: Service, body_type: type[Body]) -> None:
        self._service = service
        self._body_type = body_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admit() as generation:
                status = await self._answer(generation, Request(scope, receive), send)
        except Exception as failure:
            response = error_response(scope["path"], as_http_error(failure))
            status = response.status_code
            await response(scope, receive, send)
        self._service.metrics.count_reply(scope["path"], status)

    async def _answer(self, generation: Generation, request: Request, send: Send) -> int:
        """Returns the status. It raises only while nothing has been sent."""
        data = await self._read(request)
        # After the body, the only thing left to receive is the end of the connection.
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: generation.end(client_left()))
        try:
            reply = await asyncio.wrap_future(
                self._service.preparers.submit(self._prepare, generation, data)
            )
            del data
            if isinstance(reply, Reply):
                generation.start(reply.choices)
                if reply.streams:
                    return await _stream(generation, reply, send)
                reply = await _whole(generation, reply)
            await reply(request.scope, request.receive, send)
            return reply.status_code
        finally:
            hang_up.cancel()

    async def _read(self, request: Request) -> bytes:
        limit = self._service.options.max_body_bytes
        data = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    if len(data) > limit:
                        raise HttpError(413, f"the body is over {limit:,} bytes (--max-body-bytes)")
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive in {UPLOAD_SECONDS} s") from None
        except ClientDisconnect:
            raise client_left() from None
        return bytes(data)

    def _prepare(self, generation: Generation, data: bytes) -> Reply | Response:
        generation.check()  # its client may have left while it waited for a thread
        model = self._service.model
        body = self._body_type.parse(data)
        model.check_name(body.model)
        answer = body.prepare(model)
        return answer if isinstance(answer, Reply) else _bulky_response(answer)


async def _whole(generation: Generation, reply: Reply) -> Response:
    def whole() -> Any:
        return reply.whole([update for choice in reply.choices if (update := choice.take())])

    await generation.finish()
    if reply.is_bulky:
        return await asyncio.to_thread(lambda: _bulky_response(whole()))
    return json_response(whole())


def _bulky_response(value: Any) -> Response:
    return Response(to_json_in_pieces(value), media_type="application/json")


async def _stream(generation: Generation, reply: Reply, send: Send) -> int:
    """A failure ends the stream with an event, since clients take a cut stream for a whole one."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    last_sent = time.monotonic()
    status = 200
    try:
        while True:
            updates = await generation.updates()
            is_last = generation.finished
            if reply.is_bulky:
                events = await asyncio.to_thread(reply.render, updates)
            else:
                events = reply.render(updates)
            if is_last:
                events += reply.ending()
                break
            if updates and not events and time.monotonic() - last_sent > HEARTBEAT_SECONDS:
                events = reply.heartbeat()
            if events:
                last_sent = time.monotonic()
                body = events.encode()
                await send({"type": "http.response.body", "body": body, "more_body": True})
    except Exception as failure:
        error = as_http_error(failure)
        status = error.status
        events = reply.failure(error)
        generation.close()
    await send({"type": "http.response.body", "body": events.encode()})
    return status

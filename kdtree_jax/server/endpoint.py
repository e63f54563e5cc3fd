"""The path of every POST request: admit it, read it, prepare it in a thread, run it and reply."""

import asyncio
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kdtree_jax.client.async_submission import AsyncSubmission
from kdtree_jax.server.api.body import Body
from kdtree_jax.server.api.reply import Reply, to_json_in_pieces
from kdtree_jax.server.auth import tenant_of
from kdtree_jax.server.choice import summarize
from kdtree_jax.server.errors import as_http_error, client_left
from kdtree_jax.server.event_stream import EventStream
from kdtree_jax.server.json_responses import error_response, json_response
from kdtree_jax.server.open_request import OpenRequest
from kdtree_jax.server.request_log import record_of
from kdtree_jax.server.service import Service


class Endpoint:
    """An ASGI application. It parses, renders and tokenizes nothing in the event loop."""

    def __init__(self, service: Service, body_type: type[Body]) -> None:
        self._service = service
        self.body_type = body_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send)
        record = record_of(scope)
        try:
            async with self._service.admit(record) as request:
                if response := await self._answer(request, Request(scope, receive), stream):
                    await response(scope, receive, send)
        except Exception as failure:
            error = as_http_error(failure)
            record.fail(error)
            if stream.is_open:
                await stream.fail(error)
            else:
                await error_response(scope["path"], error)(scope, receive, send)
            del error  # its traceback refers to this frame
        self._service.metrics.count_reply(scope["path"], record.status or 200)

    async def _answer(
        self, request: OpenRequest, http: Request, stream: EventStream
    ) -> Response | None:
        """Returns None if it has streamed the reply."""
        service = self._service
        data = await service.uploads.read(request, http.stream())
        service.require_places(request, 1)
        request.is_uploaded = True
        # After the body, the only thing left to receive is the end of the connection.
        hang_up = asyncio.ensure_future(http.receive())
        hang_up.add_done_callback(lambda _: request.end(client_left()))
        try:
            prepare = partial(self._prepare, http.scope)
            reply, tenant, labels = await service.preparers.run(prepare, data)
            del data
            if not isinstance(reply, Reply):
                return reply
            request.ids += [reply.id, *labels]
            outputs = [choice.output for choice in reply.choices]
            with service.submit(request, outputs, tenant) as submission:
                try:
                    if not reply.streams:
                        return await _whole(submission, reply)
                    await stream.run(submission, reply)
                    return None
                finally:
                    request.record.facts = summarize(reply.choices) | request.record.facts
        finally:
            hang_up.cancel()

    def _prepare(
        self, scope: Scope, data: bytearray
    ) -> tuple[Reply | Response, str | None, list[str]]:
        """Also returns the tenant, within which pages and images are shared, and the body's ids."""
        model = self._service.model
        body = self.body_type.parse(data)
        model.check_name(body.model)
        shares = self._service.options.share_prefix_cache
        tenant = None if shares else tenant_of(scope, body.end_user)
        limit = self._service.options.max_body_bytes
        answer = body.prepare(model.for_request(tenant, limit if len(data) > limit else None))
        reply = answer if isinstance(answer, Reply) else _bulky_response(answer)
        return reply, tenant, body.request_ids


async def _whole(submission: AsyncSubmission, reply: Reply) -> Response:
    def whole() -> Any:
        return reply.whole([update for choice in reply.choices if (update := choice.take())])

    await submission.finish()
    if reply.is_bulky:
        return await asyncio.to_thread(lambda: _bulky_response(whole()))
    return json_response(whole())


def _bulky_response(value: Any) -> Response:
    return Response(to_json_in_pieces(value), media_type="application/json")

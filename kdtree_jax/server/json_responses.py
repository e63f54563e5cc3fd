"""Replies that are sent whole, errors among them."""

from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kdtree_jax.server.api.reply import to_json
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.request_log import record_of

ANTHROPIC_PATH = "/v1/messages"
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(path: str, error: HttpError) -> Response:
    shaped = error.as_anthropic() if path.startswith(ANTHROPIC_PATH) else error.as_openai()
    return _ErrorResponse(to_json(shaped), error)


class _ErrorResponse(Response):
    """Sending it also tells the log why."""

    def __init__(self, body: str, error: HttpError) -> None:
        super().__init__(body, error.status, _ERROR_HEADERS.get(error.status), "application/json")
        self._cause = error.cause

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record_of(scope).cause = self._cause
        await super().__call__(scope, receive, send)

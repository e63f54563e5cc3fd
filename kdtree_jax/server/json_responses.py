"""Replies that are sent whole, errors among them."""

from typing import Any

from starlette.responses import Response

from kdtree_jax.server.api.reply import to_json
from kdtree_jax.server.errors import HttpError

ANTHROPIC_PATH = "/v1/messages"
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(path: str, error: HttpError) -> Response:
    shaped = error.as_anthropic() if path.startswith(ANTHROPIC_PATH) else error.as_openai()
    return json_response(shaped, error.status)

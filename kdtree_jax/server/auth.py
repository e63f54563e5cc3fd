"""Refuses callers without the key, before any route is looked for."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from kdtree_jax.server.endpoint import error_response
from kdtree_jax.server.errors import HttpError

OPEN_PATH = "/health"


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] != OPEN_PATH and not self._has_key(scope):
            error = HttpError(401, "the API key is missing or wrong", "invalid_api_key")
            app = error_response(scope["path"], error)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        offers = bearer, headers.get(b"x-api-key", b"")
        return any(hmac.compare_digest(_digest(offer), self._digest) for offer in offers)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not even tell the key's."""
    return hashlib.sha256(key).digest()

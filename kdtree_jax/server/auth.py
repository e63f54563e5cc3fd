"""Who is calling: whether they may, and whose cached pages they may share."""

import hashlib
import hmac
from collections.abc import Collection, Sequence
from itertools import product

from starlette.types import ASGIApp, Receive, Scope, Send

from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.json_responses import error_response

HEALTH_PATHS = "/health", "/ping"  # the second is SageMaker's name
METRICS_PATHS = "/metrics", "/load"


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key.encode()) for key in keys]

    def admit(self, scope: Scope) -> bool:
        """Whether the caller has sent one of them."""
        offers = map(_digest, _credentials(scope))
        return any(hmac.compare_digest(*pair) for pair in product(offers, self._digests))


class RequireKey:
    """Refuses callers without one of the keys, before any route is looked for."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._open_paths = open_paths
        self._keys = Keys(keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_open = scope["path"] in self._open_paths
        if not is_open and not self._keys.admit(scope):
            error = HttpError(401, "the API key is missing or wrong", "invalid_api_key")
            app = error_response(scope["path"], error)
        await app(scope, receive, send)


def tenant_of(scope: Scope, end_user: str) -> str:
    """Requests share cached pages only if this is equal, since a hit tells what another has sent.

    Credentials count even if this server has no keys: a proxy in front may have checked them.
    """
    others = _headers(scope, b"authorization", b"api-key")  # such as Basic, and Azure's header
    presented = {*_credentials(scope), *(each for each in others if not _bearer_token(each))}
    return _digest(ascii((sorted(presented), end_user)).encode()).hex()


def _credentials(scope: Scope) -> list[bytes]:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    tokens = map(_bearer_token, _headers(scope, b"authorization"))
    return [each for each in (*tokens, *_headers(scope, b"x-api-key")) if each]


def _headers(scope: Scope, *names: bytes) -> list[bytes]:
    return [value for name, value in scope["headers"] if name in names]


def _bearer_token(authorization: bytes) -> bytes:
    scheme, _, token = authorization.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _digest(secret: bytes) -> bytes:
    """Digests have one length, so the time of a comparison does not even tell a key's."""
    return hashlib.sha256(secret).digest()

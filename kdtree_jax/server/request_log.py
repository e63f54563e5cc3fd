"""Gives each request an id and one line in the log, which never has a prompt or a key."""

import logging
import re
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kdtree_jax.server.errors import HttpError

_log = logging.getLogger(__name__)
_RECORD = "kdtree_jax.record"  # its key in a request's scope
_ID_HEADERS = b"x-request-id", b"request-id"  # OpenAI's clients read one, and Anthropic's the other
_USABLE_ID = re.compile(rb"[!-~]{1,200}")
_WORD_OF_A_ROUTE = re.compile(r"[a-z_]{0,32}|v\d|openapi\.json")
_MOST_PATH_WORDS = 5
# Routers and monitors ask these every few seconds, or far more often.
_PROBES = "/health", "/ping", "/load", "/metrics"


@dataclass
class Record:
    """What is known of a request. The times are `time.monotonic`'s."""

    id: str
    arrival: float = field(default_factory=time.monotonic)
    status: int | None = None
    cause: str | None = None  # of a refusal or a failure
    facts: dict[str, int | float | str] = field(default_factory=dict)  # counts and seconds

    def fail(self, error: HttpError) -> None:
        """The log has a failed stream's real status, though its client was sent a 200."""
        self.status = error.status
        self.cause = error.cause


def record_of(scope: Scope) -> Record:
    if _RECORD not in scope:
        offers = (value for name, value in scope["headers"] if name == _ID_HEADERS[0])
        usable = next(filter(_USABLE_ID.fullmatch, offers), None)
        scope[_RECORD] = Record(usable.decode() if usable else f"req_{secrets.token_hex(12)}")
    return scope[_RECORD]


class LogRequests:
    """The outermost ASGI application, so that it sees refused callers too."""

    def __init__(self, app: ASGIApp, keys: Collection[str] = ()) -> None:
        self._app = app
        # A key may also stand where an id, a route, a model's name or a field's should.
        any_key = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
        self._keys = re.compile(rf"(?<![A-Za-z0-9])(?:{any_key})(?![A-Za-z0-9])") if keys else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
                ids = [(name, record.id.encode()) for name in _ID_HEADERS]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            is_routine = scope["path"] in _PROBES and record.status in (200, 503)
            if not is_routine and _log.isEnabledFor(logging.INFO):
                _log.info("%s", self._line(scope, record))

    def _line(self, scope: Scope, record: Record) -> str:
        facts = record.facts | {"total": time.monotonic() - record.arrival}
        words = [record.id, scope["method"][:16], _route(scope["path"]), str(record.status)]
        for name, value in facts.items():
            words.append(f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}")
        if record.cause is not None:
            words.append(f'cause="{record.cause}"')
        line = " ".join(words)
        return line if self._keys is None else self._keys.sub("...", line)


def _route(path: str) -> str:
    """Some gateways put a key of their own in the path, so only plain words are shown."""
    words = path.split("/", _MOST_PATH_WORDS)
    return "/".join(word if _WORD_OF_A_ROUTE.fullmatch(word) else "..." for word in words)

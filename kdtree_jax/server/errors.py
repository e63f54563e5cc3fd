"""Failures as HTTP statuses, and in the shapes that clients read."""

import logging
import traceback
from typing import Any

from kdtree_jax.errors import PromptTooLongError, UserError, one_line
from kdtree_jax.text.grammar.grammar import GrammarError

_log = logging.getLogger(__name__)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code

    def as_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def as_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def client_left() -> HttpError:
    """Nobody reads this one. The status is nginx's, and shows only in the metrics."""
    return HttpError(499, "the client closed the connection")


def as_http_error(error: BaseException) -> HttpError:
    """Logs what is our own fault, but without its message, which may quote a prompt."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, PromptTooLongError):
        # Agents know that it is time to shorten their history by these words, or by this code.
        return HttpError(400, f"prompt is too long: {error}", "context_length_exceeded")
    if isinstance(error, UserError | GrammarError):  # clients would retry a 500 in vain
        return HttpError(400, str(error))
    kind = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s", f"a request failed with {kind}\n{frames}".rstrip())
    return HttpError(500, one_line(f"{kind}: {error}", 500))

"""Failures as HTTP statuses, and in the shapes that clients read."""

import logging
import re
import traceback
from typing import Any

from kdtree_jax.errors import MixedModelError, PromptTooLongError, UserError, one_line
from kdtree_jax.text.grammar.grammar import GrammarError

_log = logging.getLogger(__name__)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# These take a caller's text out of a message, for the log.
# A start such as "messages[0].content: " is ours, and stays.
_OUR_LEAD = re.compile(r"(?:(?:prompt is too long|the body|[\w.\[\]]{1,80}): )?")
# After "got" comes a value, and after any other colon the words of a template or a library.
_FOREIGN_END = re.compile(r"(: |,? got |(?<=^the body gives) ).*")
# From the first quote or bracket to the last, and the number in "messages[0] is 7".
_QUOTED = re.compile(r"""(?<![\w\]])(?:b?['"]|[\[{])(?:.*['"\]}]|.*)|(?<=\] is )-?\d+""")
# An unknown name stays, since an operator must know which one clients send.
_UNKNOWN_NAME = re.compile(r"the (field|model) '[\w./:\[\]-]{1,80}' is not (supported|served here)")


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code

    @property
    def cause(self) -> str:
        """For the log: the message without anything that the caller sent, but the names of
        fields and models."""
        message = one_line(self.message, 1000)
        if self.status == 500:  # any library's words, after the error's type or our own
            return message.partition(": ")[0]
        if unknown := _UNKNOWN_NAME.match(message):
            return unknown[0]
        rest = _OUR_LEAD.sub("", message, 1)
        return message.removesuffix(rest) + _QUOTED.sub("...", _FOREIGN_END.sub("", rest))

    def as_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def as_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def client_left() -> HttpError:
    """Nobody reads this one. The status is nginx's, and shows only in the log and metrics."""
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
    if isinstance(error, MixedModelError):
        return HttpError(503, str(error), "unhealthy")
    kind = type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s", f"a request failed with {kind}\n{frames}".rstrip())
    return HttpError(500, one_line(f"{kind}: {error}", 500))

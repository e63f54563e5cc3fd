"""What all replies have in common."""

import json
import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from itertools import batched
from typing import Any, ClassVar

from kdtree_jax.engine.request import Request
from kdtree_jax.server.choice import Choice, Update, make_choices
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.tools.calls import ToolCall

Json = dict[str, Any]
# All ASCII, so no client can take a character of the text for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_ITEMS_AT_ONCE = 256


def to_json_in_pieces(value: Any) -> str:
    """For a worker thread. `to_json` of a huge value would pause every other thread meanwhile."""
    if isinstance(value, dict):
        members = (f"{to_json(key)}:{to_json_in_pieces(item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if not isinstance(value, list):
        return to_json(value)
    if len(value) <= _ITEMS_AT_ONCE:  # such as the choices, which may each be huge
        return "[" + ",".join(map(to_json_in_pieces, value)) + "]"
    return "[" + ",".join(to_json(items)[1:-1] for items in batched(value, _ITEMS_AT_ONCE)) + "]"


def arguments_of(call: ToolCall) -> Json:
    """A number such as 1e999 becomes the largest float, since JSON has no infinity."""
    largest = sys.float_info.max
    return json.loads(call.arguments, parse_float=lambda n: max(-largest, min(float(n), largest)))


def weight_versions(choice: Choice) -> list[Json]:
    return list(map(asdict, choice.output.weight_versions))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Reply(ABC):
    """The methods that return a string give server-sent events."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, model: ServedModel, requests: list[Request], *, streams: bool) -> None:
        self.id = new_id(self.ID_PREFIX)
        self.model = model
        self.streams = streams
        self.created = int(time.time())
        self.choices = make_choices(requests, model.tokenizer)
        params = requests[0].params
        self.is_bulky = bool(params.logprobs or params.prompt_logprobs)  # and so slow to render
        self._is_open = False

    def opening(self) -> str:
        """What starts the stream, before the engine has begun. A second call gives nothing."""
        events = () if self._is_open else self.opening_events()
        self._is_open = True
        return "".join(map(self.encode, events))

    def render(self, updates: list[Update]) -> str:
        events = (event for update in updates for event in self.events(update))
        return self.opening() + "".join(map(self.encode, events))

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {to_json(event)}\n\n"

    def ending(self) -> str:
        return ""

    @abstractmethod
    def heartbeat(self) -> str:
        """An event that adds nothing. Not a comment, on which some clients fail."""

    @abstractmethod
    def opening_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def events(self, update: Update) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: HttpError) -> str: ...

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json:
        """The reply that is not streamed. There is one update for each choice."""

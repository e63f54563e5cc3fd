"""An output as OpenAI's response, or as its events. Both have the very same items."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from kdtree_jax.engine.request import Request
from kdtree_jax.server.api.reply import Json, Reply, new_id, weight_versions
from kdtree_jax.server.api.responses_tools import Toolbox
from kdtree_jax.server.choice import Update, Usage
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.tools.calls import ToolCall

# For each type of text: its id's prefix, its item's fields, and the others of its part and events.
_TEXTS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning_text": ("rs_", {"type": "reasoning", "summary": []}, {}, {}),
    "output_text": (
        "msg_",
        {"type": "message", "role": "assistant"},
        {"annotations": []},
        {"logprobs": []},
    ),
}
# For each type of call: its id's prefix, the field that is streamed, and that field's events.
_CALLS = {
    "function_call": ("fc_", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "input", "custom_tool_call_input"),
}


class ResponsesReply(Reply):
    ID_PREFIX = "resp_"

    def __init__(
        self,
        model: ServedModel,
        request: Request,
        toolbox: Toolbox,
        repeated: Json,
        *,
        streams: bool,
    ) -> None:
        """`repeated` are the request's fields that a response has too."""
        super().__init__(model, [request], streams=streams)
        self._toolbox = toolbox
        self._numbers = count()
        self._items: list[Json] = []  # that are done
        self._item: Json = {}  # that is open
        self._text_type: str | None = None
        self._pieces: list[str] = []
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **repeated,
        }

    def whole(self, updates: list[Update]) -> Json:
        *_, last = self.events(*updates)
        return last["response"]

    def opening_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def events(self, update: Update) -> Iterator[Json]:
        reasoning, text, calls = update.piece
        yield from self._add_text("reasoning_text", reasoning)
        yield from self._add_text("output_text", text)
        for call in calls:
            yield from self._add_call(call)
        if update.finish_reason == "length":
            yield from self._close_text("incomplete")
            yield self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif update.finish_reason == "abort":
            yield from self._close_text("incomplete")
            yield self._end("incomplete")
        elif update.finish_reason is not None:
            yield from self._close_text()
            yield self._end("completed")

    def heartbeat(self) -> str:
        return self.encode(self._event("in_progress", response=self._response))

    def failure(self, error: HttpError) -> str:
        """The openai package raises on the first of these, and Codex reads the second."""
        problem = {"code": "server_error", "message": error.message}
        opening = self.opening()
        flat = {"type": "error", "sequence_number": next(self._numbers), "param": None, **problem}
        events = [flat | error.as_openai(), self._end("failed", error=problem)]
        return opening + "".join(map(self.encode, events))

    def _add_text(self, text_type: str, text: str) -> Iterator[Json]:
        if not text:
            return
        prefix, item, part, extra = _TEXTS[text_type]
        if text_type != self._text_type:
            yield from self._open_item(prefix, item | {"content": []})
            self._text_type = text_type
            empty = {"type": text_type, "text": "", **part}
            yield self._item_event("content_part.added", content_index=0, part=empty)
        self._pieces.append(text)
        yield self._item_event(f"{text_type}.delta", content_index=0, delta=text, **extra)

    def _close_text(self, status: str = "completed") -> Iterator[Json]:
        if (text_type := self._text_type) is None:
            return
        *_, part, extra = _TEXTS[text_type]
        text = "".join(self._pieces)
        part = {"type": text_type, "text": text, **part}
        self._text_type = None
        self._pieces = []
        yield self._item_event(f"{text_type}.done", content_index=0, text=text, **extra)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._close_item({"content": [part], "status": status})

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        item = self._toolbox.item(call)
        if item["type"] == "tool_search_call":  # it has no events of its own
            yield from self._open_item("tsc_", item)
            yield self._close_item({"status": "completed"})
            return
        prefix, field, event = _CALLS[item["type"]]
        whole = {field: item[field]}
        yield from self._open_item(prefix, item | {field: ""})
        yield self._item_event(f"{event}.delta", delta=item[field])
        yield self._item_event(f"{event}.done", **whole)
        yield self._close_item(whole | {"status": "completed"})

    def _open_item(self, id_prefix: str, fields: Json) -> Iterator[Json]:
        yield from self._close_text()
        self._item = {"id": new_id(id_prefix), **fields, "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._items), item=self._item)

    def _close_item(self, changes: Json) -> Json:
        index = len(self._items)
        self._items.append(self._item | changes)
        return self._event("output_item.done", output_index=index, item=self._items[index])

    def _end(self, status: str, **fields: Any) -> Json:
        usage = Usage.of(self.choices)
        fields["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        fields["weight_versions"] = weight_versions(self.choices[0])
        response = self._response | fields | {"status": status, "output": self._items}
        return self._event(status, response=response)

    def _item_event(self, name: str, **fields: Any) -> Json:
        return self._event(name, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

"""An output as Anthropic's message, or as its events."""

from collections.abc import Iterator
from functools import cached_property

from kdtree_jax.server.api.reply import Json, Reply, arguments_of, weight_versions
from kdtree_jax.server.choice import Update, Usage
from kdtree_jax.server.errors import HttpError
from kdtree_jax.text.tools.calls import ToolCall

# Clients expect one on each thought, and send it back. We check none.
_SIGNATURE = "unsigned"


class MessagesReply(Reply):
    ID_PREFIX = "msg_"

    _blocks = 0  # that were started
    _open: str | None = None  # the type of the last one, until it is stopped

    def whole(self, updates: list[Update]) -> Json:
        [update] = updates
        reasoning, text, calls = update.piece
        thought = {"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE}
        content = [
            *([thought] if reasoning else []),
            *([{"type": "text", "text": text}] if text else []),
            *(_tool_use(call, arguments_of(call)) for call in calls),
        ]
        return self._message | {"content": content, **self._totals(update), **self._stop(update)}

    def opening_events(self) -> Iterator[Json]:
        """The cached tokens are not known yet. The last event has the whole usage."""
        yield {"type": "message_start", "message": self._message | {"usage": self._usage()}}

    def events(self, update: Update) -> Iterator[Json]:
        reasoning, text, calls = update.piece
        if reasoning:
            if self._open != "thinking":
                yield from self._start_block({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta({"type": "thinking_delta", "thinking": reasoning})
        if text:
            if self._open != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": text})
        for call in calls:
            yield from self._start_block(_tool_use(call, {}))
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
            yield from self._stop_block()
        if update.finish_reason is not None:
            yield from self._stop_block()
            yield {"type": "message_delta", "delta": self._stop(update), **self._totals(update)}
            yield {"type": "message_stop"}

    def heartbeat(self) -> str:
        return self.encode({"type": "ping"})

    def failure(self, error: HttpError) -> str:
        return self.encode(error.as_anthropic())

    @cached_property
    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}
        self._blocks += 1
        self._open = block["type"]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _stop_block(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._blocks - 1}
        self._open = None

    def _stop(self, update: Update) -> Json:
        output = update.choice.output
        stop_string = output.transcript and output.transcript.stop_string
        if update.finish_reason == "stop":
            reason = "stop_sequence" if stop_string else "end_turn"
            return {"stop_reason": reason, "stop_sequence": stop_string}
        if update.finish_reason == "tool_calls":
            reason = "tool_use"
        elif update.finish_reason == "abort":  # a client may send the turn back to continue it
            reason = "pause_turn"
        elif len(output.token_ids) < output.request.params.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self, update: Update) -> Json:
        return {"usage": self._usage(), "weight_versions": weight_versions(update.choice)}

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input tokens."""
        usage = Usage.of(self.choices)
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}

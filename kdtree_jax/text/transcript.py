"""Sorts an output's tokens into reasoning, text and tool calls, so that they can be streamed."""

from collections.abc import Sequence
from typing import NamedTuple

from kdtree_jax.text.detokenizer import Detokenizer
from kdtree_jax.text.stop_strings import StopFilter
from kdtree_jax.text.tokenizer import END_THINK, THINK, Tokenizer
from kdtree_jax.text.tools.calls import ToolCall
from kdtree_jax.text.tools.declarations import Tool, function_names
from kdtree_jax.text.tools.formats import Marker
from kdtree_jax.text.tools.parser import CallParser


class Piece(NamedTuple):
    """What became final in an output. `any(piece)` says whether there is anything."""

    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Transcript:
    """One output. The result does not depend on how its tokens are cut into chunks.

    Args:
        stops: strings that end the output. They apply to the answer's text alone.
        prompt_ids: the tokens before the output.
        chat: whether a chat template made the prompt. Only a chat has reasoning.
        tools: those that may be called. With none, a chat's call markers are dropped.
        keeps_stop: whether the text includes the stop string that ends it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        prompt_ids: Sequence[int] = (),
        *,
        chat: bool = False,
        tools: Sequence[Tool] = (),
        keeps_stop: bool = False,
    ) -> None:
        self.reasoning_tokens = 0  # with the think tokens that the model wrote
        self._detokenizer = Detokenizer(tokenizer, prompt_ids)
        self._stop_filter = StopFilter(stops, keeps_stop=keeps_stop)
        self._has_stops = bool(stops)
        self._reasoning = _Stream[str]()
        self._text = _Stream[str]()
        self._calls = _Stream[ToolCall]()

        # Kimi's template opens the thought, and Qwen3 opens its own with its first token.
        self._thinking = chat and tokenizer.ends_in_open_thought(prompt_ids)
        self._has_reasoning = self._thinking
        self._opener = tokenizer.special_ids.get(THINK) if chat and not self._thinking else None
        self._closer = tokenizer.special_ids.get(END_THINK)
        self._closer_is_late = False  # whether a call ended the thought before its closing token
        self._after_thought = chat and list(prompt_ids[-1:]) == [self._closer]

        self._parser: CallParser | None = None
        self._markers: dict[int, Marker] = {}
        self._call_ends_thought = False
        form = tokenizer.require_call_format() if tools else tokenizer.call_format if chat else None
        if form is not None:
            self._markers = {tokenizer.special_ids[each.name]: each for each in form.markers}
            self._call_ends_thought = form.call_ends_thought
            if tools:
                self._parser = CallParser(form, function_names(tools), self._calls.items.extend)
        self._steering_ids = {self._opener, self._closer, *self._markers}

    @property
    def stopped(self) -> bool:
        """Whether a stop string was found."""
        return self._stop_filter.stopped

    @property
    def stop_string(self) -> str | None:
        """The one that was found."""
        return self._stop_filter.found

    @property
    def text(self) -> str:
        """The answer so far. After `close`, all of it."""
        return "".join(self._text.items)

    @property
    def reasoning(self) -> str | None:
        return "".join(self._reasoning.items) if self._has_reasoning else None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._calls.items)

    def extend(self, token_ids: Sequence[int]) -> int:
        """Adds tokens up to the one that completes a stop string, and returns how many."""
        can_stop = self._has_stops and not self._thinking
        if not can_stop and self._steering_ids.isdisjoint(token_ids):
            self._add_ordinary(token_ids)
            return len(token_ids)
        for count, token_id in enumerate(token_ids):
            if self.stopped:
                return count
            self._add(token_id)
        return len(token_ids)

    def extend_unstopped(self, token_ids: Sequence[int]) -> None:
        """Adds tokens that no stop string may end at, as under `min_tokens`."""
        self._stop_filter.armed = False
        self.extend(token_ids)
        self._stop_filter.armed = True

    def close(self) -> None:
        """Ends the output, which makes final whatever was held back."""
        self._write(self._detokenizer.flush())
        if self._parser is not None:
            self._write_answer(self._parser.close())
        self._text.items.append(self._stop_filter.flush())

    def take(self) -> Piece:
        """What has become final since the last call. What may start a stop string has not."""
        reasoning = "".join(self._reasoning.take())
        return Piece(reasoning, "".join(self._text.take()), tuple(self._calls.take()))

    def finish_reason(self, engine_reason: str) -> str:
        """The reason to report, after `close`. A turn that was cut short stays "length"."""
        reason = "stop" if self.stopped else engine_reason
        return "tool_calls" if reason == "stop" and self._calls.items else reason

    def _add(self, token_id: int) -> None:
        if token_id == self._opener:
            self._thinking = self._has_reasoning = True
            self.reasoning_tokens += 1
        elif token_id == self._closer and self._thinking:
            self._end_thought()
            self.reasoning_tokens += 1
        elif token_id in self._markers and (self._call_ends_thought or not self._thinking):
            self._add_marker(self._markers[token_id])
        elif token_id == self._closer and self._closer_is_late:
            self._closer_is_late = False
        else:
            self._add_ordinary([token_id])
        self._opener = None

    def _add_ordinary(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            self._opener = None
        if self._thinking:
            self.reasoning_tokens += len(token_ids)
        self._write(self._detokenizer.decode(token_ids))

    def _add_marker(self, marker: Marker) -> None:
        if self._parser is None:
            self.reasoning_tokens += self._thinking
            return
        if self._thinking:
            self._end_thought()
            self._closer_is_late = True
        self._write(self._detokenizer.flush())
        self._write_answer(self._parser.marker(marker))
        self._text.items.append(self._stop_filter.flush())  # text is streamed before its call

    def _end_thought(self) -> None:
        self._write(self._detokenizer.flush())
        self._thinking = False
        self._after_thought = True

    def _write(self, piece: str) -> None:
        if self._thinking:
            self._reasoning.items.append(piece)
            return
        if self._after_thought:  # the blank line there is framing
            piece = piece.lstrip("\n")
            self._after_thought = not piece
        self._write_answer(piece if self._parser is None else self._parser.text(piece))

    def _write_answer(self, piece: str) -> None:
        self._text.items.append(self._stop_filter.feed(piece))


class _Stream[T]:
    """A growing list, and how much of it a reader has taken."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._taken = 0

    def take(self) -> list[T]:
        new = self.items[self._taken :]
        self._taken = len(self.items)
        return new

"""Turns tokens into text one at a time, so that the text can be streamed and stopped."""

import codecs
from collections.abc import Sequence

from kdtree_jax.text.tokenizer import END_THINK, THINK, Tokenizer


class Transcript:
    """An output's reasoning and answer. Stop strings apply to the answer alone."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], chat_prompt: Sequence[int] | None = None
    ) -> None:
        """Only a chat has reasoning. Kimi's template opens the thought; Qwen3 opens its own."""
        thinking = chat_prompt is not None and tokenizer.ends_in_open_thought(chat_prompt)
        self._opener = None if chat_prompt is None else tokenizer.special_ids.get(THINK)
        self.text = ""
        self.reasoning = "" if thinking else None
        self.stopped = False
        self._tokenizer, self._stops, self._thinking = tokenizer, stops, thinking
        self._started = self._closed = False
        # A character's bytes may be spread over several tokens.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> None:
        first, self._started = not self._started, True
        if first and not self._thinking and token_id == self._opener:
            self._thinking, self.reasoning = True, ""
        elif self._thinking and token_id == self._tokenizer.special_ids.get(END_THINK):
            self._append(self._decoder.decode(b"", final=True))
            self._thinking = False
        else:
            self._append(self._decoder.decode(self._tokenizer.token_bytes(token_id, first=first)))

    def extend(self, token_ids: Sequence[int]) -> int:
        """Adds tokens up to the one that completes a stop string, and returns how many."""
        ends_thought = self._thinking and self._tokenizer.special_ids.get(END_THINK) in token_ids
        if self._started and not ends_thought and (self._thinking or not self._stops):
            self._append(
                self._decoder.decode(b"".join(map(self._tokenizer.token_bytes, token_ids)))
            )
            return len(token_ids)
        for count, token_id in enumerate(token_ids):
            if self.stopped:
                return count
            self.add(token_id)
        return len(token_ids)

    def close(self) -> None:
        if not self.stopped:
            self._append(self._decoder.decode(b"", final=True))
        self._closed = True

    def settled_length(self) -> int:
        """How much of `text` no later token can turn into the start of a stop string."""
        if self._closed:
            return len(self.text)
        starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        return len(self.text) - max(map(len, filter(self.text.endswith, starts)), default=0)

    def _append(self, piece: str) -> None:
        if self._thinking:
            self.reasoning = f"{self.reasoning}{piece}"
            return
        searched = len(self.text)
        self.text += piece
        found = (self.text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._stops)
        if matches := [index for index in found if index >= 0]:
            self.text, self.stopped = self.text[: min(matches)], True

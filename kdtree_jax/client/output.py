"""A request's text, as it arrives."""

from typing import NamedTuple

from kdtree_jax.client.completion import Completion, Stats
from kdtree_jax.engine.sequence import Sequence
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Transcript


class Piece(NamedTuple):
    reasoning: str
    text: str


class OutputProcessor:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer | None, *, chat: bool) -> None:
        self.sequence = sequence
        self._transcript: Transcript | None = None
        self._tokens_read = self._reasoning_taken = self._text_taken = 0
        if tokenizer is not None:
            chat_prompt = sequence.prompt_ids if chat else None
            self._transcript = Transcript(tokenizer, sequence.params.stop, chat_prompt)
            sequence.on_tokens = self._read_new_tokens

    def take(self) -> Piece:
        """What has become final since the last call."""
        if (transcript := self._transcript) is None:
            return Piece("", "")
        reasoning = (transcript.reasoning or "")[self._reasoning_taken :]
        text = transcript.text[self._text_taken : transcript.settled_length()]
        self._reasoning_taken += len(reasoning)
        self._text_taken += len(text)
        return Piece(reasoning, text)

    def completion(self, compile_seconds: float, backends: dict[str, str]) -> Completion:
        sequence, transcript = self.sequence, self._transcript
        assert sequence.finish_reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=sequence.output_ids,
            finish_reason=sequence.finish_reason,
            logprobs=sequence.logprobs if sequence.params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=Stats.of(sequence, compile_seconds, backends),
        )

    def _read_new_tokens(self, sequence: Sequence) -> None:
        transcript = self._transcript
        assert transcript is not None
        shown = len(sequence.output_ids) - (sequence.finish_reason == "stop")  # not a stop token
        self._tokens_read += transcript.extend(sequence.output_ids[self._tokens_read : shown])
        if transcript.stopped:
            del sequence.output_ids[self._tokens_read :], sequence.logprobs[self._tokens_read :]
            sequence.finish_reason = "stop"
        if sequence.finish_reason:
            transcript.close()
            sequence.on_tokens = None

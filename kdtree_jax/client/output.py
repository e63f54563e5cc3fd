"""A request's text, as it arrives."""

from kdtree_jax.client.completion import Completion, Stats
from kdtree_jax.engine.request import Request
from kdtree_jax.engine.sequence import Sequence
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Piece, Transcript


class OutputProcessor:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer | None, request: Request) -> None:
        self.sequence = sequence
        self._transcript: Transcript | None = None
        self._tokens_read = 0
        if tokenizer is not None:
            self._transcript = Transcript(
                tokenizer,
                request.params.stop,
                request.prompt_ids,
                chat=request.chat,
                tools=request.tools,
            )
            sequence.on_tokens = self._read_new_tokens

    def take(self) -> Piece:
        """What has become final since the last call."""
        return Piece() if self._transcript is None else self._transcript.take()

    def completion(self, compile_seconds: float, backends: dict[str, str]) -> Completion:
        sequence, transcript = self.sequence, self._transcript
        reason = sequence.finish_reason
        assert reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=sequence.output_ids,
            finish_reason=reason if transcript is None else transcript.finish_reason(reason),
            logprobs=sequence.logprobs if sequence.params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=Stats.of(sequence, compile_seconds, backends),
            tool_calls=[] if transcript is None else transcript.tool_calls,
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

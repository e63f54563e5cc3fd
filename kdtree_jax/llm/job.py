"""A request's text, as it arrives."""

from typing import NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.completion import Completion, Stats
from kdtree_jax.engine.request import Request
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Transcript


class Task(NamedTuple):
    """What to generate, already checked against the model."""

    prompt_ids: list[int]
    params: SamplingParams
    chat: bool = False  # whether a chat template made the prompt


class Piece(NamedTuple):
    reasoning: str
    text: str


class Job:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, *, chat: bool) -> None:
        self.request = request
        self._transcript: Transcript | None = None
        self._tokens_read = self._reasoning_taken = self._text_taken = 0
        if tokenizer is not None:
            chat_prompt = request.prompt_ids if chat else None
            self._transcript = Transcript(tokenizer, request.params.stop, chat_prompt)
            request.on_tokens = self._read_new_tokens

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
        request, transcript = self.request, self._transcript
        assert request.finish_reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=request.output_ids,
            finish_reason=request.finish_reason,
            logprobs=request.logprobs if request.params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=Stats.of(request, compile_seconds, backends),
        )

    def _read_new_tokens(self, request: Request) -> None:
        transcript = self._transcript
        assert transcript is not None
        shown = len(request.output_ids) - (request.finish_reason == "stop")  # not a stop token
        self._tokens_read += transcript.extend(request.output_ids[self._tokens_read : shown])
        if transcript.stopped:
            del request.output_ids[self._tokens_read :], request.logprobs[self._tokens_read :]
            request.finish_reason = "stop"
        if request.finish_reason:
            transcript.close()
            request.on_tokens = None

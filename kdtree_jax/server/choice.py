"""One sample of one prompt: what the engine has made of it, and how much of that was sent."""

from typing import NamedTuple

from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.request import Request
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Piece


class Update(NamedTuple):
    """What is new in a choice. A reply that is not streamed gets one, with everything."""

    choice: "Choice"
    piece: Piece
    tokens: slice  # of the output
    is_first: bool
    finish_reason: str | None  # "stop", "length" or "tool_calls"


class Choice:
    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer | None, first: "Choice | None"
    ) -> None:
        """`first` is the first sample of the same prompt, if this is a later one."""
        self.index = index
        self.request = request
        self.output = OutputProcessor(request, tokenizer)
        self.cached_tokens = 0
        self.preemptions = 0
        self.started = False  # whether its prompt has been computed
        self.last_token_time = 0.0
        self._first = first
        self._tokens_sent: int | None = None
        self._end_sent = False

    @property
    def first_sample(self) -> "Choice":
        """Only that one scores the prompt."""
        return self._first or self

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    @property
    def reasoning_tokens(self) -> int:
        transcript = self.output.transcript
        return 0 if transcript is None else transcript.reasoning_tokens

    def add(self, delta: Delta) -> None:
        self.output.add(delta)
        if delta.token_ids or delta.finish_reason:
            self.started = True
            self.cached_tokens = delta.cached_tokens
            self.preemptions = delta.preemptions

    def take(self) -> Update | None:
        count = len(self.output.token_ids)
        reason = self.output.finish_reason
        has_news = not self._end_sent and (count != self._tokens_sent or reason is not None)
        if not (has_news and self.started and self.first_sample.started):
            return None
        if reason is not None and self.output.transcript is not None:
            reason = self.output.transcript.finish_reason(reason)
        tokens = slice(self._tokens_sent or 0, count)
        update = Update(self, self.output.take(), tokens, self._tokens_sent is None, reason)
        self._tokens_sent = count
        self._end_sent = reason is not None
        return update


def make_choices(requests: list[Request], tokenizer: Tokenizer | None) -> list[Choice]:
    """In OpenAI's order, which has a prompt's samples next to each other."""
    choices: list[Choice] = []
    for request in requests:
        for sample in request.samples():
            first = choices[-sample.sample] if sample.sample else None
            choices.append(Choice(len(choices), sample, tokenizer, first))
    return choices


class Usage(NamedTuple):
    """A prompt counts once, however many samples it has."""

    prompt: int
    cached: int  # of the prompt
    output: int
    reasoning: int  # of the output

    @classmethod
    def of(cls, choices: list[Choice]) -> "Usage":
        firsts = [choice for choice in choices if choice.first_sample is choice]
        return cls(
            prompt=sum(len(choice.request.prompt_ids) for choice in firsts),
            cached=sum(choice.cached_tokens for choice in firsts),
            output=sum(len(choice.output.token_ids) for choice in choices),
            reasoning=sum(choice.reasoning_tokens for choice in choices),
        )

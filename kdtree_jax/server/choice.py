"""One sample of one prompt in a reply, and how much of it was sent."""

from typing import NamedTuple

from kdtree_jax.client.output import OutputProcessor, outputs_of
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
    def __init__(self, index: int, output: OutputProcessor) -> None:
        self.index = index
        self.output = output
        self.request = output.request
        self._tokens_sent: int | None = None
        self._end_sent = False

    @property
    def started(self) -> bool:
        """Whether its prompt has been computed, and scored if that was asked for."""
        return self.output.started and self.output.first_sample.started

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    def take(self) -> Update | None:
        count = len(self.output.token_ids)
        if self._end_sent or not self.started or (count == self._tokens_sent and not self.finished):
            return None
        tokens = slice(self._tokens_sent or 0, count)
        is_first = self._tokens_sent is None
        self._tokens_sent = count
        self._end_sent = self.finished
        return Update(self, self.output.take(), tokens, is_first, self.output.reported_reason)


def make_choices(requests: list[Request], tokenizer: Tokenizer | None) -> list[Choice]:
    """In OpenAI's order, which has a prompt's samples next to each other."""
    return [Choice(*numbered) for numbered in enumerate(outputs_of(requests, tokenizer))]


class Usage(NamedTuple):
    """A prompt counts once, however many samples it has."""

    prompt: int
    cached: int  # of the prompt
    output: int
    reasoning: int  # of the output

    @classmethod
    def of(cls, choices: list[Choice]) -> "Usage":
        outputs = [choice.output for choice in choices]
        firsts = [output for output in outputs if output.first_sample is output]
        return cls(
            prompt=sum(len(output.request.prompt_ids) for output in firsts),
            cached=sum(output.latest.cached_tokens for output in firsts),
            output=sum(len(output.token_ids) for output in outputs),
            reasoning=sum(each.transcript.reasoning_tokens for each in outputs if each.transcript),
        )


def summarize(choices: list[Choice]) -> dict[str, int | float | str]:
    """For the log."""
    usage = Usage.of(choices)
    reasons = {choice.output.reported_reason or "abort" for choice in choices}
    return {
        "prompt": usage.prompt,
        "cached": usage.cached,
        "output": usage.output,
        "rounds": sum(choice.output.rounds for choice in choices),
        "finish": ",".join(sorted(reasons)),
    }

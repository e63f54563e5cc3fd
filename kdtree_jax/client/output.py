"""One request's result, put together from the engine's deltas in the caller's own thread."""

from bisect import bisect_left
from itertools import accumulate

from kdtree_jax.client.completion import Completion, Stats
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.request import Request
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Piece, Transcript


class OutputProcessor:
    """A stop string ends it before the engine knows. Whoever sees that should send an abort."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        self.rounds = 0
        self._plain_rounds = 0
        self._tokens_from_rounds = 0
        self._round_seconds = 0.0
        self._latest = Delta(0)
        self.transcript: Transcript | None = None
        if tokenizer is not None:
            self.transcript = Transcript(
                tokenizer,
                request.params.stop,
                request.prompt_ids,
                chat=request.chat,
                tools=request.tools,
            )

    def add(self, delta: Delta) -> None:
        """Tokens and rounds after a stop string do not count."""
        if self.finish_reason is not None:
            return
        self._latest = delta
        self.finish_reason = delta.finish_reason
        self.error = delta.error
        kept = self._read_text(delta)
        self.token_ids += delta.token_ids[:kept]
        if self.request.params.logprobs:
            self.logprobs += delta.logprobs[:kept]
        if delta.round_counts:
            rounds = bisect_left(list(accumulate(delta.round_counts)), kept) + 1
            self.rounds += rounds
            self._plain_rounds += 0 if delta.budget else rounds
            self._tokens_from_rounds += kept
            self._round_seconds += delta.round_seconds

    def take(self) -> Piece:
        """What has become final since the last call."""
        return Piece() if self.transcript is None else self.transcript.take()

    def completion(self, compile_seconds: float, backends: dict[str, str]) -> Completion:
        transcript = self.transcript
        reason = self.finish_reason
        assert reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=self.token_ids,
            finish_reason=reason if transcript is None else transcript.finish_reason(reason),
            logprobs=self.logprobs if self.request.params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=self._stats(compile_seconds, backends),
            tool_calls=[] if transcript is None else transcript.tool_calls,
        )

    def _read_text(self, delta: Delta) -> int:
        """Returns how many of the delta's tokens belong to the output."""
        kept = len(delta.token_ids)
        if (transcript := self.transcript) is None:
            return kept
        shown = kept - (delta.finish_reason == "stop")  # a stop token is no part of the text
        read = transcript.extend(delta.token_ids[:shown])
        if transcript.stopped:
            kept = read
            self.finish_reason = "stop"
            self.error = None
        if self.finish_reason is not None:
            transcript.close()
        return kept

    def _stats(self, compile_seconds: float, backends: dict[str, str]) -> Stats:
        return Stats(
            rounds=self.rounds,
            acceptance_length=self._tokens_from_rounds / self.rounds if self.rounds else None,
            prompt_tps=len(self.request.prompt_ids) / self._latest.prefill_seconds,
            generation_tps=self._tokens_from_rounds / self._round_seconds if self.rounds else None,
            compile_seconds=compile_seconds,
            kernel_backend=dict(backends),
            cached_tokens=self._latest.cached_tokens,
            preemptions=self._latest.preemptions,
            plain_rounds=self._plain_rounds,
        )

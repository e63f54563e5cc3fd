"""One request's result, put together from the engine's deltas in the caller's own thread."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from kdtree_jax.client.completion import Completion, Stats
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.transcript import Piece, Transcript


class ScoreLists:
    """Log-probabilities as users get them: for each token a float, and a dict of alternatives."""

    def __init__(self, alternatives: int, *, first_is_unscored: bool = False) -> None:
        self.logprobs: list[Any] = [None] * first_is_unscored
        self.top: list[Any] = [None] * first_is_unscored
        self._alternatives = alternatives

    def extend(self, scores: Scores, tokens: int | None = None) -> None:
        self.logprobs += scores.logprobs[:tokens].tolist()
        if self._alternatives:
            ids, values = (
                np.asarray(array)[:tokens, : self._alternatives].tolist()
                for array in (scores.top_ids, scores.top_logprobs)
            )
            self.top += map(dict, map(zip, ids, values))


class OutputProcessor:
    """A stop string ends it before the engine knows. Whoever sees that should send an abort."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.token_ids: list[int] = []
        params = request.params
        self.scores = ScoreLists(params.top_logprobs)
        self.prompt_scores = ScoreLists(params.prompt_top_logprobs, first_is_unscored=True)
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
        if delta.prompt_scores is not None:
            return self.prompt_scores.extend(delta.prompt_scores)
        self._latest = delta
        self.finish_reason = delta.finish_reason
        self.error = delta.error
        kept = self._read_text(delta)
        self.token_ids += delta.token_ids[:kept]
        if delta.scores is not None:
            self.scores.extend(delta.scores, kept)
        if delta.round_counts:
            rounds = bisect_left(list(accumulate(delta.round_counts)), kept) + 1
            self.rounds += rounds
            self._plain_rounds += 0 if delta.budget else rounds
            self._tokens_from_rounds += kept
            self._round_seconds += delta.round_seconds

    def take_prompt_scores(self, first_sample: "OutputProcessor") -> None:
        """Only the first of a prompt's samples scores it. Call this when both have finished."""
        if asked := first_sample.request.params.prompt_logprobs:
            self.request = self.request._replace(
                params=replace(self.request.params, prompt_logprobs=asked)
            )
            self.prompt_scores = first_sample.prompt_scores
            if len(self.prompt_scores.logprobs) < len(self.request.prompt_ids):
                self.error = first_sample.error

    def take(self) -> Piece:
        """What has become final since the last call."""
        return Piece() if self.transcript is None else self.transcript.take()

    def completion(self, compile_seconds: float, backends: dict[str, str]) -> Completion:
        transcript = self.transcript
        reason = self.finish_reason
        params = self.request.params
        assert reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=self.token_ids,
            finish_reason=reason if transcript is None else transcript.finish_reason(reason),
            logprobs=self.scores.logprobs if params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=self._stats(compile_seconds, backends),
            tool_calls=[] if transcript is None else transcript.tool_calls,
            top_logprobs=self.scores.top if params.top_logprobs else None,
            prompt_logprobs=self.prompt_scores.logprobs if params.prompt_logprobs else None,
            prompt_top_logprobs=self.prompt_scores.top if params.prompt_top_logprobs else None,
        )

    def _read_text(self, delta: Delta) -> int:
        """Returns how many of the delta's tokens belong to the output."""
        kept = len(delta.token_ids)
        if (transcript := self.transcript) is None:
            return kept
        shown = kept - (delta.finish_reason == "stop")  # a stop token is no part of the text
        early = min(max(self.request.params.min_tokens - len(self.token_ids), 0), shown)
        if early:
            transcript.extend_unstopped(delta.token_ids[:early])
        read = early + transcript.extend(delta.token_ids[early:shown])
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

"""One request's result, put together from the engine's deltas in the caller's own thread."""

from collections.abc import Iterable, Iterator
from itertools import filterfalse, pairwise
from typing import Any

import numpy as np

from kdtree_jax.client.completion import Completion, Result, Stats, WeightSpan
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
        # From 1, for the likeliest. None for a token that is not among those that the device gave.
        self.ranks: list[int | None] = [None] * first_is_unscored
        self._alternatives = alternatives

    def extend(self, scores: Scores, tokens: int | None = None) -> None:
        self.logprobs += scores.logprobs[:tokens].tolist()
        if self._alternatives:
            ids, values = (
                np.asarray(array)[:tokens, : self._alternatives].tolist()
                for array in (scores.top_ids, scores.top_logprobs)
            )
            self.top += map(dict, map(zip, ids, values))

    def extend_ranks(self, scores: Scores, token_ids: list[int]) -> None:
        """`token_ids` are all of the prompt's. Ties rank as greedy decoding breaks them."""
        start = len(self.ranks)
        scored = np.array(token_ids[start : start + len(scores.logprobs)])
        found = np.asarray(scores.top_ids) == scored[:, None]
        self.ranks += [rank or None for rank in (found.any(1) * (found.argmax(1) + 1)).tolist()]

    def pad(self, tokens: int) -> None:
        """For a prompt that was cut short before all of it was scored."""
        for values in (self.logprobs, self.ranks, *([self.top] if self._alternatives else [])):
            values.extend([None] * (tokens - len(values)))


class OutputProcessor:
    """One sample of one prompt."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, first: "OutputProcessor | None" = None
    ) -> None:
        """`first` is the first sample of the same prompt, if this is a later one."""
        self.request = request
        self.token_ids: list[int] = []
        params = request.params
        self.scores = ScoreLists(params.top_logprobs)
        self.prompt_scores = ScoreLists(params.prompt_top_logprobs, first_is_unscored=True)
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        self.started = False  # whether its prompt has been computed
        self.latest = Delta(0)  # which has the request's totals so far
        self.rounds = 0
        self._plain_rounds = 0
        self._tokens_from_rounds = 0
        self._round_seconds = 0.0
        self._first = first
        self._version_starts: list[tuple[str, int]] = []
        self.transcript: Transcript | None = None
        if tokenizer is not None:
            self.transcript = Transcript(
                tokenizer,
                request.params.stop,
                request.prompt_ids,
                chat=request.chat,
                tools=request.tools,
                keeps_stop=params.include_stop_str_in_output,
            )
        self._shown_stop_ids: set[int] = set()  # any other stop token is no part of the text
        if tokenizer is not None and params.include_stop_str_in_output:
            self._shown_stop_ids = set(filterfalse(tokenizer.is_control, params.stop_token_ids))

    @property
    def first_sample(self) -> "OutputProcessor":
        """Only that one scores the prompt."""
        return self._first or self

    @property
    def reported_reason(self) -> str | None:
        """`finish_reason` as users get it, which may be "tool_calls"."""
        if self.finish_reason is None or self.transcript is None:
            return self.finish_reason
        return self.transcript.finish_reason(self.finish_reason)

    @property
    def weight_versions(self) -> list[WeightSpan]:
        bounds = pairwise([*self._version_starts, ("", len(self.token_ids))])
        return [WeightSpan(version, start, end) for (version, start), (_, end) in bounds]

    def add(self, delta: Delta) -> int:
        """Returns how many of its tokens count. Those after a stop string do not."""
        if delta.prompt_scores is not None:
            self.prompt_scores.extend(delta.prompt_scores)
            self.prompt_scores.extend_ranks(delta.prompt_scores, self.request.prompt_ids)
            return 0
        if delta.finish_reason != "abort":
            self.latest = delta
        elif self.request.params.prompt_logprobs:
            self.prompt_scores.pad(len(self.request.prompt_ids))
        starts = self._version_starts
        if not starts or (delta.token_ids and starts[-1][0] != delta.weight_version):
            starts.append((delta.weight_version, len(self.token_ids)))
        self.started |= bool(delta.token_ids or delta.finish_reason)
        self.finish_reason = delta.finish_reason
        self.error = delta.error
        kept = self._read_text(delta)
        self.token_ids += delta.token_ids[:kept]
        if delta.scores is not None:
            self.scores.extend(delta.scores, kept)
        if delta.from_round:
            self.rounds += 1
            self._plain_rounds += not delta.budget
            self._tokens_from_rounds += kept
            self._round_seconds += delta.round_seconds
        return kept

    def take(self) -> Piece:
        """What has become final since the last call."""
        return Piece() if self.transcript is None else self.transcript.take()

    def result(self, compile_seconds: float, backends: dict[str, str]) -> Result:
        """Call it when this sample and the first have finished."""
        first = self.first_sample
        params = first.request.params
        lacks_scores = len(first.prompt_scores.logprobs) < len(self.request.prompt_ids)
        if error := first.error if params.prompt_logprobs and lacks_scores else self.error:
            return error
        transcript = self.transcript
        reason = self.reported_reason
        assert reason is not None
        return Completion(
            text=None if transcript is None else transcript.text,
            token_ids=self.token_ids,
            finish_reason=reason,
            logprobs=self.scores.logprobs if params.logprobs else None,
            reasoning=None if transcript is None else transcript.reasoning,
            stats=self._stats(compile_seconds, backends),
            tool_calls=[] if transcript is None else transcript.tool_calls,
            top_logprobs=self.scores.top if params.top_logprobs else None,
            prompt_logprobs=first.prompt_scores.logprobs if params.prompt_logprobs else None,
            prompt_top_logprobs=first.prompt_scores.top if params.prompt_top_logprobs else None,
            weight_versions=self.weight_versions,
        )

    def _read_text(self, delta: Delta) -> int:
        """Returns how many of the delta's tokens belong to the output."""
        kept = len(delta.token_ids)
        if (transcript := self.transcript) is None:
            return kept
        hides = delta.finish_reason == "stop" and delta.token_ids[-1] not in self._shown_stop_ids
        shown = kept - hides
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
        prefill_seconds = self.latest.prefill_seconds  # 0 if it was cut short before any token
        return Stats(
            rounds=self.rounds,
            acceptance_length=self._tokens_from_rounds / self.rounds if self.rounds else None,
            prompt_tps=len(self.request.prompt_ids) / prefill_seconds if prefill_seconds else 0.0,
            generation_tps=self._tokens_from_rounds / self._round_seconds if self.rounds else None,
            compile_seconds=compile_seconds,
            kernel_backend=dict(backends),
            cached_tokens=self.latest.cached_tokens,
            preemptions=self.latest.preemptions,
            plain_rounds=self._plain_rounds,
        )


def outputs_of(
    requests: Iterable[Request], tokenizer: Tokenizer | None
) -> Iterator[OutputProcessor]:
    """One for each sample of each request, in order."""
    for request in requests:
        first, *others = request.samples()
        yield (first_output := OutputProcessor(first, tokenizer))
        yield from (OutputProcessor(other, tokenizer, first_output) for other in others)

"""Keeps each caller's unfinished requests, and tells it what has become of them."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from kdtree_jax.decode.state import Status
from kdtree_jax.engine.delta import Delta, NonFiniteLogitsError
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.runner.report import RowReport, read_scores
from kdtree_jax.scheduler.sequence import Sequence
from pallas_kernels.attention.geometry import PAGE_SIZE

_FINISH_REASONS: dict[int, str] = {
    Status.STOP: "stop",
    Status.LENGTH: "length",
    Status.NON_FINITE: "error",
}


class Ledger:
    def __init__(
        self, deliver: Callable[[int, list[Delta]], None], on_end: Callable[[Sequence], None]
    ) -> None:
        """`deliver` gets a caller and its deltas. `on_end` frees what a sequence holds."""
        self.unfinished = defaultdict[int, dict[int, Sequence]](dict)  # by caller and index
        self.weight_version = "0"
        self._deliver = deliver
        self._on_end = on_end
        self._deltas = defaultdict[int, list[Delta]](list)  # not delivered yet, by caller

    def open(self, sequence: Sequence) -> None:
        self.unfinished[sequence.caller][sequence.index] = sequence

    def record(self, sequence: Sequence, row: RowReport, delta: Delta) -> None:
        """`delta` describes the pass that made `row`."""
        finish_reason = _FINISH_REASONS.get(row.status)
        if not row.tokens and finish_reason is None:
            return
        error = None
        if row.status == Status.NON_FINITE:
            error = sequence.grammar_error or _non_finite(len(sequence.token_ids))
        delta = delta._replace(
            token_ids=row.tokens,
            scores=read_scores(row.scores) if sequence.params.logprobs else None,
            finish_reason=finish_reason,
            error=error,
            weight_version=self.weight_version,
            drafts=row.drafts,
            scheduled_at=sequence.scheduled_at,
            prefill_seconds=sequence.prefill_seconds,
            cached_tokens=sequence.cached_tokens,
            preemptions=sequence.preemptions,
        )
        self._deltas[sequence.caller].append(delta)
        if finish_reason is not None:
            self._end(sequence)

    def record_prompt_scores(self, sequence: Sequence, scores: Scores) -> None:
        if (failed := np.isnan(np.asarray(scores.logprobs))).any():
            position = sequence.scored_pages * PAGE_SIZE + 1 + int(failed.argmax())
            return self.fail([sequence], _non_finite(position))
        sequence.scored_pages += 1
        self._deltas[sequence.caller].append(Delta(sequence.index, prompt_scores=scores))

    def fail(self, sequences: list[Sequence], error: BaseException) -> None:
        for sequence in sequences:
            self._deltas[sequence.caller].append(Delta.failed(sequence.index, error))
            self._end(sequence)
        self.flush()

    def abort(self, caller: int, index: int | None) -> None:
        """Ends one request, or all of a caller's. Only another host can still be reading them."""
        own = self.unfinished.get(caller, {})
        chosen = [own[each] for each in (own if index is None else [index]) if each in own]
        self.fail(chosen, RuntimeError("process 0 has dropped this request"))

    def cut_all_short(self) -> None:
        """Ends every request with what it has so far."""
        for sequence in [each for own in self.unfinished.values() for each in own.values()]:
            self._deltas[sequence.caller].append(self.cut_short(sequence.index))
            self._end(sequence)
        self.flush()

    def cut_short(self, index: int) -> Delta:
        """The delta that ends a request so. Any thread may ask for it."""
        return Delta(index, finish_reason="abort", weight_version=self.weight_version)

    def flush(self) -> None:
        while self._deltas:
            self._deliver(*self._deltas.popitem())

    def _end(self, sequence: Sequence) -> None:
        self._on_end(sequence)
        del self.unfinished[sequence.caller][sequence.index]
        if not self.unfinished[sequence.caller]:
            del self.unfinished[sequence.caller]


def _non_finite(position: int) -> NonFiniteLogitsError:
    problem = f"the target's logits for position {position} are NaN or infinite"
    return NonFiniteLogitsError(f"{problem}; the weights may be damaged")

"""Chooses each step's batch size and mode, with an eye on what is compiled already."""

from kdtree_jax.runner.buckets import Batch
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.scheduler.sequence import Sequence

_LEAST_PATIENCE_SECONDS = 2.0


class BatchPolicy:
    """After a warm-up, every step gets the smallest batch that holds it.

    Without one, compiling stalls every stream. So a draining batch moves only among compiled
    programs, until it has run in too large a one for as long as the last compile took.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._oversized = False
        self._oversized_seconds = 0.0

    def choose(self, running: list[Sequence], rows: int, *, was_idle: bool) -> Batch:
        """`rows` of the running sequences decode in this step. The others will soon."""
        ready = self._runner.ready
        mode = self._runner.buckets.mode_for(sequence.params for sequence in running)
        ideal = Batch(self._runner.buckets.batch_for(len(running)), mode)
        fitting = [batch for batch in ready if batch.size >= rows and batch.mode >= mode]
        patience = max(self._runner.last_compile_seconds, _LEAST_PATIENCE_SECONDS)
        none_holds_all = all(batch.size < ideal.size for batch in fitting)
        self._oversized = ideal not in ready
        if self._oversized and (none_holds_all or was_idle or self._oversized_seconds > patience):
            self._oversized = False
            fitting = [ideal]
        if not self._oversized:
            self._oversized_seconds = 0.0
        return min(fitting)

    def add_round(self, seconds: float) -> None:
        if self._oversized:
            self._oversized_seconds += seconds

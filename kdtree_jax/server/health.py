"""Whether the engine is alive, and gets on with its work."""

import time

from kdtree_jax.engine.engine import Engine
from kdtree_jax.errors import one_line
from kdtree_jax.server.metrics import Metrics


class Health:
    def __init__(self, engine: Engine, metrics: Metrics, stall_seconds: float) -> None:
        self._engine = engine
        self._metrics = metrics
        self._stall_seconds = stall_seconds
        self._work_done = 0
        self._last_progress = time.monotonic()

    @property
    def is_dead(self) -> bool:
        return self._engine.inbox.failure is not None

    @property
    def problem(self) -> str | None:
        if (failure := self._engine.inbox.failure) is not None:
            return one_line(f"the engine has died: {type(failure).__name__}: {failure}", 500)
        if (seconds := time.monotonic() - self._last_progress) > self._stall_seconds:
            return f"the engine has made no progress for {seconds:.0f} s"
        return None

    def look(self) -> None:
        """Call it often. Every step computes some of a prompt, or hands out a delta."""
        loop = self._engine.loop
        work_done = loop.counters.prefill_tokens + self._metrics.deltas
        if work_done != self._work_done or loop.idle or loop.runner.compiling:
            self._work_done = work_done
            self._last_progress = time.monotonic()

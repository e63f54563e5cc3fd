"""Whether the engine is alive, and gets on with its work."""

import time

from kdtree_jax.client.client import EngineClient
from kdtree_jax.errors import one_line
from kdtree_jax.server.metrics import Metrics


class Health:
    def __init__(self, client: EngineClient, metrics: Metrics, stall_seconds: float) -> None:
        self._client = client
        self._metrics = metrics
        self._stall_seconds = stall_seconds
        self._work_done = 0
        self._last_progress = time.monotonic()

    @property
    def is_dead(self) -> bool:
        return self._client.status().failure is not None

    @property
    def problem(self) -> str | None:
        status = self._client.status()
        if (failure := status.failure) is not None:
            return one_line(f"the engine has died: {type(failure).__name__}: {failure}", 500)
        if status.refusal is not None:
            return str(status.refusal)
        if (seconds := time.monotonic() - self._last_progress) > self._stall_seconds:
            return f"the engine has made no progress for {seconds:.0f} s"
        return None

    def look(self) -> None:
        """Call it often. Every step computes some of a prompt, or hands out a delta."""
        status = self._client.status()
        work_done = status.prefill_tokens + self._metrics.deltas
        if work_done != self._work_done or not status.is_stepping:
            self._work_done = work_done
            self._last_progress = time.monotonic()

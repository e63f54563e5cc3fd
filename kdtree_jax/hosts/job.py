"""The processes of one job: a store that they share, and how a failure ends them all.

The store is that of JAX's coordination service. Unlike a collective, it never touches a device,
so it neither stalls the steps in flight nor hangs when a host has died.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

_BLOCKING_MS = 200
_POLL_SECONDS = 0.005
_WATCH_SECONDS = 0.2
_FAILURE = "failure"


class HostError(RuntimeError):
    """A process of this job failed."""

    def __init__(self, process: int, problem: str, status: int) -> None:
        super().__init__(f"process {process}: {problem}")
        self.process = process
        self.problem = problem
        self.status = status


class Job:
    """Values are JSON. Nothing here starts a back end."""

    def __init__(self) -> None:
        from jax._src.distributed import global_state  # JAX has no public way to its store

        self.process: int = global_state.process_id
        self.processes: int = global_state.num_processes
        self._store: Any = global_state.client

    @classmethod
    def of_several_hosts(cls) -> "Job | None":
        job = cls() if jax.distributed.is_initialized() else None
        return job if job is not None and job.processes > 1 else None

    def put(self, key: str, value: Any) -> None:
        self._store.key_value_set(f"kdtree/{key}", json.dumps(value))

    def delete(self, key: str) -> None:
        self._store.key_value_delete(f"kdtree/{key}")

    def get(self, key: str, while_waiting: Callable[[], None]) -> Any:
        """Waits for the key. `while_waiting` is called now and then, and may raise.

        The store remembers a blocking read until its key is set, even after it has timed out. So
        a long wait blocks only once, and then polls.
        """
        key = f"kdtree/{key}"
        with _unless("DEADLINE_EXCEEDED"):
            return json.loads(self._store.blocking_key_value_get(key, _BLOCKING_MS))
        while True:
            while_waiting()
            with _unless("NOT_FOUND"):
                return json.loads(self._store.key_value_try_get(key))
            time.sleep(_POLL_SECONDS)

    def values(self, folder: str) -> list[Any]:
        return [json.loads(text) for _, text in self._store.key_value_dir_get(f"kdtree/{folder}")]

    def meet(self, name: str, seconds: float) -> None:
        """Waits until every process has come here, or the time is up."""
        self.put(f"{name}/{self.process}", True)
        deadline = time.monotonic() + seconds
        while len(self.values(name)) < self.processes and time.monotonic() < deadline:
            time.sleep(0.02)

    def fail(self, problem: str, status: int = 1) -> HostError:
        """Tells the others. Returns the job's first failure, of which later ones are effects."""
        ours = HostError(self.process, problem, status)
        with suppress(jax.errors.JaxRuntimeError):  # another was first, or process 0 is gone
            self.put(f"{_FAILURE}/first", [self.process, problem, status])
        with suppress(jax.errors.JaxRuntimeError):
            return self.failure() or ours
        return ours

    def failure(self) -> HostError | None:
        return next((HostError(*record) for record in self.values(_FAILURE)), None)


@contextmanager
def _unless(code: str) -> Iterator[None]:
    """Ignores the store's error with this code."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if code not in str(error):
            raise


class Watchdog:
    """Reports a job's failure from a thread of its own, as others may hang in a collective."""

    def __init__(self, job: Job, on_failure: Callable[[HostError], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(job, on_failure), name="kdtree-watchdog", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _watch(self, job: Job, on_failure: Callable[[HostError], None]) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            try:
                failure = job.failure()
            except jax.errors.JaxRuntimeError:
                failure = HostError(0, "it cannot be reached", 1)
            if failure is not None:
                return on_failure(failure)

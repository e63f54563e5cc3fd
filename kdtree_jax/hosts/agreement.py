"""Keeps the engines of several hosts in step: all must launch the same programs.

Every host runs the same scheduler on the same commands. Process 0 decides all that depends on
timing or chance, and the others follow it.
"""

import hashlib
import json
from collections.abc import Callable
from itertools import count
from typing import Any

from kdtree_jax.errors import UserError
from kdtree_jax.hosts.job import Job

_ENGINES = count()  # every process makes its engines in the same order
_CLOSED = "closed"

# Gives process 0's result of a function, on every host. It travels as JSON.
Decide = Callable[[Callable[[], list[Any]]], list[Any]]


def _same(value: Any) -> Any:
    return value


class Hosts:
    """On a single host, nothing is sent. The `while_waiting` arguments may raise to end a wait."""

    def __init__(self) -> None:
        self.job = Job.of_several_hosts()
        self.leads = self.job is None or self.job.process == 0
        self._name = f"engine{next(_ENGINES)}" if self.job else ""
        self._decisions = count()
        self._calls = count()

    def decide[T](
        self,
        choose: Callable[[], T],
        while_waiting: Callable[[], None],
        to_json: Callable[[T], Any] = _same,
        from_json: Callable[[Any], T] = _same,
    ) -> T:
        """Process 0's result of `choose`, which runs only there. For the engine thread."""
        if (job := self.job) is None:
            return choose()
        # Each follower gets a copy, so that it can delete it.
        folder = f"{self._name}/decision{next(self._decisions)}"
        if not self.leads:
            record = job.get(f"{folder}/{job.process}", while_waiting)
            job.delete(f"{folder}/{job.process}")
            return from_json(record)
        decision = choose()
        record = to_json(decision)
        for process in range(1, job.processes):
            job.put(f"{folder}/{process}", record)
        return decision

    def meet(self, while_waiting: Callable[[], None]) -> None:
        """Waits until the engine thread of every process has come here."""
        self.gather(True, while_waiting)

    def gather(self, value: Any, while_waiting: Callable[[], None]) -> list[Any]:
        """Each process's `value`, on all of them. It travels as JSON. For the engine thread."""
        if (job := self.job) is None:
            return [value]
        folder = f"{self._name}/meeting{next(self._decisions)}"
        job.put(f"{folder}/{job.process}", value)
        return [job.get(f"{folder}/{process}", while_waiting) for process in range(job.processes)]

    def agree(
        self, what: str, describe: Callable[[], Any], while_waiting: Callable[[], None]
    ) -> None:
        """Waits for every process to come here, and raises on all of them unless they describe
        the same thing. For one caller at a time."""
        if (job := self.job) is None:
            return
        text = json.dumps([what, describe()], sort_keys=True, default=str)
        number = self._post(job, hashlib.sha256(text.encode()).hexdigest())
        digests = [job.get(self._key(number, each), while_waiting) for each in range(job.processes)]
        if number:
            job.delete(self._key(number - 1, job.process))  # everyone has read that one by now
        if _CLOSED in digests:
            raise UserError(
                f"process {digests.index(_CLOSED)} has closed its engine or ended; "
                "every process must make the same calls"
            )
        if odd := [process for process, digest in enumerate(digests) if digest != digests[0]]:
            raise UserError(
                f"process {odd[0]} and process 0 differ in their {what}; "
                "every process must make the same calls, in the same order"
            )

    def leave(self) -> None:
        """So that the others do not wait for a call that will never come."""
        if self.job is not None:
            self._post(self.job, _CLOSED)

    def _post(self, job: Job, digest: str) -> int:
        number = next(self._calls)
        job.put(self._key(number, job.process), digest)
        return number

    def _key(self, number: int, process: int) -> str:
        return f"{self._name}/call{number}/{process}"

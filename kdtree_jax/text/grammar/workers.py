"""Has worker processes write new grammars, and remembers the results.

Compiling a grammar can take minutes or gigabytes, or overflow the stack, and a thread cannot be
stopped. A process can.
"""

import atexit
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import psutil

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar import limits
from kdtree_jax.text.grammar.job import REFUSAL, Job, Written

Outcome = Written | str  # a string is a refusal

_log = logging.getLogger(__name__)
_MOST_IDLE = 2
# An arena for each thread, or a backtrace, would use up much of a worker's memory.
_SMALL_PROCESS = {"MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}
_SMALL_BYTES = 64 * 2**20
_CACHE_CHARACTERS = 64 * 2**20
_ENTRY_CHARACTERS = 500  # about what an entry takes besides its text
_TOO_LATE = (
    f"{REFUSAL}: compiling them took more than {limits.WALL_SECONDS:g} s; "
    "if the machine was busy, try again"
)


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", script, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _SMALL_PROCESS,
            start_new_session=True,  # out of Ctrl-C's reach
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_reusable(self) -> bool:
        """Memory that a large job left behind would count against the next one's limit."""
        with suppress(psutil.NoSuchProcess):
            return (
                self.is_alive and psutil.Process(self._process.pid).memory_info().rss < _SMALL_BYTES
            )
        return False

    def run(self, job_text: str, deadline: float) -> Outcome:
        """`deadline` is by `time.monotonic`, which all processes share."""
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(f"[{limits.CPU_SECONDS}, {deadline}, {job_text}]\n".encode())
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            return _cause_of_death(process.wait())
        reply = json.loads(line)
        if "failure" in reply:
            raise RuntimeError(f"the grammar worker failed: {reply['failure']}")
        return Written(*reply["written"]) if "written" in reply else str(reply["refusal"])

    def stop(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # closes its pipes, and waits
            pass


def _cause_of_death(status: int) -> str:
    match -status:
        case signal.SIGPROF:
            return f"{REFUSAL}: compiling them takes more than {limits.CPU_SECONDS:g} s of CPU time"
        case signal.SIGABRT:
            return f"{REFUSAL}: compiling them takes more than {limits.WORKER_BYTES >> 20} MiB"
        case signal.SIGSEGV | signal.SIGBUS:
            return f"{REFUSAL}: they nest too deeply, or are too large"
        case signal.SIGALRM:
            raise UserError(_TOO_LATE)  # not remembered, since it depends on the load
    raise RuntimeError(f"the grammar worker ended with status {status}")


class _Pool:
    """Each running job has a worker of its own, so a quick one does not wait for slow ones."""

    def __init__(self) -> None:
        self._places = threading.Semaphore(limits.MAX_WORKERS)
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._outcomes: OrderedDict[bytes, Outcome] = OrderedDict()
        self._cached_characters = 0

    def outcome(self, job: Job) -> Outcome:
        text = json.dumps(job)
        key = hashlib.sha256(text.encode()).digest()
        with self._lock:
            if key in self._outcomes:
                self._outcomes.move_to_end(key)
                return self._outcomes[key]
        outcome = self._run(text)
        self._remember(key, outcome)
        if isinstance(outcome, Written) and outcome.left_out:
            _log.warning(
                "a tool is not held to some uses of: %s. With strict: true, an error says where",
                ", ".join(outcome.left_out),
            )
        return outcome

    def stop_idle_workers(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _run(self, job_text: str) -> Outcome:
        deadline = time.monotonic() + limits.WALL_SECONDS
        if not self._places.acquire(timeout=limits.WALL_SECONDS):
            raise UserError(_TOO_LATE)
        try:
            worker = self._take()
            try:
                outcome = worker.run(job_text, deadline)
            except BaseException:
                worker.stop()
                raise
            self._put_back(worker)
            return outcome
        finally:
            self._places.release()

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).is_alive:
                    return worker
                worker.stop()
        return _Worker()

    def _put_back(self, worker: _Worker) -> None:
        with self._lock:
            if worker.is_reusable and len(self._idle) < _MOST_IDLE:
                self._idle.append(worker)
                return
        worker.stop()

    def _remember(self, key: bytes, outcome: Outcome) -> None:
        with self._lock:
            if key not in self._outcomes:
                self._outcomes[key] = outcome
                self._cached_characters += _size(outcome)
            while self._cached_characters > _CACHE_CHARACTERS:
                self._cached_characters -= _size(self._outcomes.popitem(last=False)[1])


def _size(outcome: Outcome) -> int:
    return _ENTRY_CHARACTERS + len(outcome if isinstance(outcome, str) else outcome.lark)


_pools: dict[int, _Pool] = {}  # by process id: a forked child must not use its parent's pipes


def write_in_worker(job: Job) -> Written:
    """Blocks for `WALL_SECONDS` at most, without the GIL. An agent's next turn hits the cache."""
    outcome = _own_pool().outcome(job)
    if isinstance(outcome, str):
        raise UserError(outcome)
    return outcome


def _own_pool() -> _Pool:
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())


atexit.register(lambda: _own_pool().stop_idle_workers())

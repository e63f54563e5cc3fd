"""The threads that parse bodies, render and tokenize prompts, and wait for grammars."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from kdtree_jax.server.errors import HttpError


class _Lane(NamedTuple):
    max_bytes: float  # of a body
    threads: int
    patience: float | None  # the seconds that a body may wait for a thread


# Time and memory grow with a body's size, so each size has threads of its own, and large bodies
# never hold up small ones. Each busy thread slows the engine's, since they share an interpreter.
# Small bodies can have many: those that take long are waiting for a grammar's process.
_LANES = (
    _Lane(max_bytes=64 * 2**10, threads=32, patience=None),
    _Lane(max_bytes=2 * 2**20, threads=4, patience=None),  # about a context of 256k tokens
    _Lane(max_bytes=math.inf, threads=1, patience=3),
)


class Preparers:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(lane.threads, "kdtree-prepare") for lane in _LANES}
        self._unfinished: set[Future] = set()

    @property
    def is_busy(self) -> bool:
        """A thread cannot be stopped, so it may outlast its request."""
        return bool(self._unfinished)

    async def run[T](self, prepare: Callable[[bytearray], T], data: bytearray) -> T:
        lane = next(lane for lane in _LANES if len(data) <= lane.max_bytes)
        work = self._pools[lane].submit(prepare, data)
        self._unfinished.add(work)
        work.add_done_callback(self._unfinished.discard)
        result = asyncio.wrap_future(work)
        try:
            await asyncio.wait([result], timeout=lane.patience)
            if work.cancel():  # which succeeds only if it has not started
                raise HttpError(503, "other large requests came first; try again", "queue_full")
            return await result
        finally:
            result.cancel()
            if work.cancel():
                data.clear()  # the pool's queue keeps it until a thread is free
            del work, result  # or an error's traceback would keep the error alive through them

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

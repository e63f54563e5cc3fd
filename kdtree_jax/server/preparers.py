"""The threads that parse bodies, render and tokenize prompts, and wait for grammars."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from kdtree_jax.server.api.base64_size import base64_bytes
from kdtree_jax.server.api.json_size import count_values
from kdtree_jax.server.errors import HttpError


class _Lane(NamedTuple):
    max_weight: float
    threads: int
    patience: float | None  # the seconds that a body may wait for a thread


# Each weight of body has threads of its own, so heavy ones never hold up light ones. Every busy
# thread slows the engine's, since they share an interpreter. But a thread may also wait seconds
# for a grammar's process, and a few of those must not fill a lane.
_LIGHT = _Lane(max_weight=64 * 2**10, threads=32, patience=None)
_USUAL = _Lane(max_weight=2 * 2**20, threads=16, patience=None)  # a history of 256k tokens fits
_HEAVY = _Lane(max_weight=math.inf, threads=1, patience=3)
# Heavy only for its images, as each turn of an agent that takes screenshots is. Hashing and
# decoding those leave the interpreter to other threads.
_WITH_IMAGES = _Lane(max_weight=math.inf, threads=4, patience=60)
_LANES = _LIGHT, _USUAL, _HEAVY, _WITH_IMAGES
# The bytes of plain text that take as long to prepare:
_VALUE_WEIGHT = 2
_CONTAINER_WEIGHT = 100  # which may be a message, for the template to render


class Preparers:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(lane.threads, "kdtree-prepare") for lane in _LANES}
        self._unfinished: set[Future] = set()

    @property
    def is_busy(self) -> bool:
        """A thread cannot be stopped, so it may outlast its request."""
        return bool(self._unfinished)

    async def run[T](self, prepare: Callable[[bytearray], T], data: bytearray) -> T:
        lane = _lane_of(data)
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


def _lane_of(data: bytearray) -> _Lane:
    if len(data) > _USUAL.max_weight >= len(data) - base64_bytes(data):
        return _WITH_IMAGES
    weight = _weight_of(data)
    return next(lane for lane in _LANES if weight <= lane.max_weight)


def _weight_of(data: bytearray) -> int:
    if len(data) > _USUAL.max_weight:  # it is heavy anyway, and counting would hold up the loop
        return len(data)
    values, containers = count_values(data)
    return len(data) + _VALUE_WEIGHT * values + _CONTAINER_WEIGHT * containers

"""Carries one call's deltas from the engine thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from kdtree_jax.engine.delta import Delta

Delivery = list[Delta] | BaseException
# A small model's steps come faster than this. A chunk for each would take the engine thread's time,
# since the two share an interpreter. The first token and the end never wait.
_LEAST_SECONDS_BETWEEN_READS = 0.04


class Mailbox:
    def __init__(self, receive: Callable[[list[Delivery]], None]) -> None:
        """`receive` is called in the event loop, with all that came since its last call."""
        self._receive: Callable[[list[Delivery]], None] | None = receive
        self._loop = asyncio.get_running_loop()
        self._deliveries = deque[Delivery]()
        self._timer: asyncio.TimerHandle | None = None
        self._must_wake = True  # false while a read is due anyway

    def put(self, delivery: Delivery) -> None:
        """For the engine thread, so it neither blocks nor raises."""
        self._deliveries.append(delivery)
        is_an_end = isinstance(delivery, BaseException) or any(d.finish_reason for d in delivery)
        if self._must_wake or is_an_end:
            self._must_wake = False
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._read)

    def close(self) -> None:
        self._receive = None

    def _read(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._must_wake = True  # before looking, so that no delivery falls in between
        if self._deliveries and self._receive is not None:
            self._must_wake = False
            self._timer = self._loop.call_later(_LEAST_SECONDS_BETWEEN_READS, self._read)
            self._receive([self._deliveries.popleft() for _ in range(len(self._deliveries))])

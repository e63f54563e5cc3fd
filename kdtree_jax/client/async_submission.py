"""A submission that is read in an asyncio event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from kdtree_jax.client.call import Call
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.client.submission import Delivery, Observer, Submission
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.engine import Engine

# Steps come faster than this. Reading each at once would take time from the engine thread, since
# the two share an interpreter. The first token and the end never wait.
_LEAST_SECONDS_BETWEEN_READS = 0.04


class AsyncSubmission(Submission):
    """Its outputs fill as deltas come, whether or not anybody waits. So a stop string frees its
    slot at once, and a slow reader only finds more at a time.

    The first failure ends all the outputs. On several hosts, process 0 submits alone.
    """

    def __init__(self, engine: Engine, observe: Observer, tenant: str | None) -> None:
        def observe_or_fail(output: OutputProcessor, delta: Delta, kept_tokens: int) -> None:
            if output.error is not None:
                raise output.error
            observe(output, delta, kept_tokens)

        call = Call(engine, self._deliver, on_every_host=False, tenant=tenant)
        super().__init__(call, observe_or_fail)
        self._ledger = engine.loop.ledger
        self._failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._deliveries = deque[Delivery]()
        self._next_read: asyncio.TimerHandle | None = None
        self._must_wake = True  # false while a read is due anyway

    async def wait(self) -> None:
        """Until an output has changed or failed since the last wait."""
        await self._changed.wait()
        self._changed.clear()

    def has_finished(self) -> bool:
        """Raises the failure, if there was one."""
        if self._failure is not None:
            raise self._failure
        return not self.unfinished

    async def finish(self) -> None:
        while not self.has_finished():
            await self.wait()

    def cut_short(self) -> None:
        """Ends the unfinished outputs with what they have, and the reason "abort"."""
        self._deliveries.append(list(map(self._ledger.cut_short, self.unfinished)))
        self._read()
        self._call.close()

    def close(self) -> None:
        """Aborts the unfinished outputs."""
        self._call.close()
        self.unfinished.clear()

    def _deliver(self, delivery: Delivery) -> None:
        """For the engine thread, so it neither blocks nor raises."""
        self._deliveries.append(delivery)
        is_an_end = isinstance(delivery, BaseException) or any(d.finish_reason for d in delivery)
        if self._must_wake or is_an_end:
            self._must_wake = False
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._read)

    def _read(self) -> None:
        if self._next_read is not None:
            self._next_read.cancel()
            self._next_read = None
        self._must_wake = True  # before looking, so that no delivery falls in between
        if not (self._deliveries and self.unfinished):
            return
        self._must_wake = False
        self._next_read = self._loop.call_later(_LEAST_SECONDS_BETWEEN_READS, self._read)
        self._changed.set()
        try:
            for _ in range(len(self._deliveries)):
                self.receive(self._deliveries.popleft())
        except BaseException as error:
            self._failure = error
            self.close()

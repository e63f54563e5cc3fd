"""One HTTP request's run through the engine. It lives in the event loop."""

import asyncio
import time

from kdtree_jax.engine.call import Call
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.engine import Engine
from kdtree_jax.server.choice import Choice, Update
from kdtree_jax.server.errors import HttpError, as_http_error, client_left
from kdtree_jax.server.mailbox import Delivery, Mailbox
from kdtree_jax.server.metrics import Metrics
from kdtree_jax.server.places import Places


class Generation:
    """Deltas are read as they come, whether or not the client keeps up. So a stop string frees
    its slot at once, and a slow reader only gets larger chunks.

    It holds a place in the queue from the start, and later one for each unfinished choice.
    """

    def __init__(self, engine: Engine, places: Places, metrics: Metrics) -> None:
        places.take(1)
        self._held = 1
        self._places = places
        self._metrics = metrics
        self._arrival = time.perf_counter()
        self._choices: list[Choice] = []
        self._changed = asyncio.Event()
        self._error: HttpError | None = None
        self._mailbox = Mailbox(self._receive)
        self._call = Call(engine, self._mailbox.put, on_every_host=False)

    @property
    def finished(self) -> bool:
        return not self._held

    def start(self, choices: list[Choice]) -> None:
        self.check()
        self._places.take(len(choices), held=self._held)
        self._held = len(choices)
        self._choices = choices
        self._call.submit([choice.request for choice in choices])

    async def updates(self) -> list[Update]:
        """Waits for the engine. If `finished` is true on return, these are the last."""
        await self._wait()
        return [update for choice in self._choices if (update := choice.take())]

    async def finish(self) -> None:
        while not self.finished:
            await self._wait()
        self.check()

    def end(self, error: HttpError) -> None:
        """Frees whatever is unfinished. If anything was, the reader gets `error`."""
        if self.finished:
            return
        self._error = error
        if self._choices:  # otherwise a thread may still be preparing it, which keeps its place
            self._metrics.count_aborts(self._held)
            self._release(self._held)

    def close(self) -> None:
        self.end(client_left())
        if not self.finished:
            self._release(self._held)

    def check(self) -> None:
        if (error := self._error) is not None:
            # A copy, since a raised one would hold this object until the next garbage collection.
            raise HttpError(error.status, error.message, error.code)

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        self.check()

    def _receive(self, deliveries: list[Delivery]) -> None:
        now = time.perf_counter()
        try:
            for delivery in deliveries:
                if isinstance(delivery, BaseException):
                    raise delivery
                for delta in delivery:
                    self._add(self._choices[delta.request], delta, now)
        except BaseException as error:
            self.end(as_http_error(error))
        self._changed.set()

    def _add(self, choice: Choice, delta: Delta, now: float) -> None:
        if choice.finished:
            return
        was_started = choice.started
        tokens_before = len(choice.output.token_ids)
        choice.add(delta)
        if choice.output.error is not None:
            raise choice.output.error
        self._metrics.count_delta(delta, len(choice.output.token_ids) - tokens_before)
        if choice.started and not was_started:
            self._metrics.count_start(choice, now - self._arrival)
        elif was_started and now > choice.last_token_time:
            self._metrics.count_pause(now - choice.last_token_time)
        choice.last_token_time = now
        if choice.finished:
            if delta.finish_reason is None:  # the text ended it, which the engine cannot see
                self._call.abort(delta.request)
            self._metrics.count_finish(choice, now - self._arrival)
            self._release(1)

    def _release(self, places: int) -> None:
        self._places.give_back(places)
        self._held -= places
        if self.finished:
            self._call.close()
            self._mailbox.close()
            self._changed.set()

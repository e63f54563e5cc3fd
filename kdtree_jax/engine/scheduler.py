"""Gives batch slots and cache pages to requests, first come first served."""

from collections import deque
from itertools import count

from kdtree_jax.engine.sequence import Sequence


class Scheduler:
    """A request waits until it can have every page that it could need, so none stalls halfway."""

    def __init__(self, slots: int, pages: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}
        self.free_pages = list(range(pages))
        self._slots = slots

    def admit(self) -> list[int]:
        """Starts the requests that fit, in the lowest free slots, and returns those slots."""
        started = []
        while self.waiting and len(self.running) < self._slots:
            request = self.waiting[0]
            if request.finish_reason is None:
                if request.pages_needed > len(self.free_pages):
                    break
                slot = next(slot for slot in count() if slot not in self.running)
                request.pages = [self.free_pages.pop() for _ in range(request.pages_needed)]
                self.running[slot] = request
                started.append(slot)
            self.waiting.popleft()
        return started

    def release_finished(self) -> list[int]:
        """Takes back the slots and pages of finished requests, and returns those slots."""
        slots = [slot for slot, request in self.running.items() if request.finish_reason]
        for request in map(self.running.pop, slots):
            self.free_pages += request.pages
            request.pages = []
        return slots

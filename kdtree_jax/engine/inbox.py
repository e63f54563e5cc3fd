"""The one way into the engine thread, and the ways back out of it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from kdtree_jax.engine.commands import Command
from kdtree_jax.engine.delta import Delta

# Called in the engine thread with a step's deltas, or with the error that ended the engine. It
# must neither block nor raise.
Deliver = Callable[[list[Delta] | BaseException], None]


class EngineClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the engine is closed")


@dataclass
class Outbox:
    """One call's. `done` is set when the engine has ended the call, or has run its task."""

    deliver: Deliver = lambda _: None
    task: Callable[..., Any] | None = None
    done: Future[Any] = field(default_factory=Future)


class Inbox:
    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self.outboxes: dict[int, Outbox] = {}  # by caller
        self._commands = SimpleQueue[Command]()
        self._lock = threading.Lock()

    def put(self, command: Command) -> None:
        """Takes no lock, so a finaliser may call it."""
        self._commands.put(command)

    def take(self, *, wait: bool) -> list[Command]:
        commands = [self._commands.get()] if wait else []
        with suppress(Empty):
            while True:
                commands.append(self._commands.get_nowait())
        return commands

    def register(self, caller: int, outbox: Outbox) -> None:
        with self._lock:
            self.check()
            self.outboxes[caller] = outbox

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    def finish(self, caller: int, result: Any = None, error: BaseException | None = None) -> None:
        if (outbox := self.outboxes.pop(caller, None)) is None:
            return
        if error is None:
            outbox.done.set_result(result)
        else:
            outbox.deliver(error)
            outbox.done.set_exception(error)

    def shut(self, failure: BaseException) -> None:
        """Ends every call with the first failure, and refuses all later calls with it."""
        with self._lock:
            self.failure = self.failure or failure
        for caller in list(self.outboxes):
            self.finish(caller, error=self.failure)

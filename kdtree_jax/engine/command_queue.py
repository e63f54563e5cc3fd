"""Carries out callers' commands in the engine thread, each in its turn."""

from collections import deque
from collections.abc import Callable
from typing import Any

from kdtree_jax.engine.commands import Abort, Command, Pause, Resume, RunTask, Stop, Submit
from kdtree_jax.engine.inbox import EngineClosedError, Inbox
from kdtree_jax.engine.loop import EngineLoop


class CommandQueue:
    """A task waits until the loop is at rest, and every later command waits behind the task."""

    def __init__(self, loop: EngineLoop, inbox: Inbox, *, can_recover: bool) -> None:
        """One host cannot recover alone: the others have gone on, or hang in a collective."""
        # Every host has these, so process 0 alone may ask for one. Each takes the loop first.
        self.named_tasks: dict[str, Callable[..., Any]] = {}
        self._loop = loop
        self._inbox = inbox
        self._can_recover = can_recover
        self._held = deque[Command]()
        self._closed_callers: list[int] = []

    @property
    def idle(self) -> bool:
        return self._loop.at_rest and not self._held

    def advance(self, new_commands: list[Command]) -> None:
        """Runs the commands whose turn it is, and then one step."""
        for command in new_commands:
            if isinstance(command, Stop):
                raise EngineClosedError
            if isinstance(command, Abort):  # at once, and again in its turn for what is still held
                self._loop.ledger.abort(*command)
            self._held.append(command)
        self._release()
        if not self._loop.paused:
            self._recovering(self._loop.step)
        # Only now has the device ended the steps that were sent before these calls closed.
        while self._closed_callers:
            self._inbox.finish(self._closed_callers.pop())

    def _release(self) -> None:
        while self._held:
            if _needs_rest(self._held[0]) and not self._loop.at_rest:
                if not any(map(_interrupts, self._held)):
                    return
                self._recovering(self._loop.pause)  # so that no task keeps a pause waiting
            self._carry_out(self._held.popleft())

    def _carry_out(self, command: Command) -> None:
        loop = self._loop
        match command:
            case Submit(caller, first_index, requests):
                for index, request in enumerate(requests, first_index):
                    loop.add(caller, index, *request)
            case Abort(caller, index):
                loop.ledger.abort(caller, index)
                if index is None:
                    self._closed_callers.append(caller)
            case Pause(caller, mode):
                self._recovering(loop.pause)
                if mode == "abort":
                    loop.ledger.cut_all_short()
                self._inbox.finish(caller)
            case Resume(caller):
                if loop.refusal is None:  # the paused requests must not go on with a mixed model
                    loop.paused = False
                self._inbox.finish(caller, error=loop.refusal)
            case RunTask():
                self._run_task(command)

    def _run_task(self, command: RunTask) -> None:
        self._inbox.check()
        caller, name, arguments = command
        task = self._inbox.outboxes[caller].task if name is None else self.named_tasks[name]
        assert task is not None
        try:
            self._inbox.finish(caller, task(self._loop, *arguments))
        except Exception as error:
            if not self._can_recover:
                raise
            self._inbox.finish(caller, error=error)

    def _recovering(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not self._can_recover or isinstance(error, EngineClosedError):
                raise
            self._loop.recover(error)


def _needs_rest(command: Command) -> bool:
    return isinstance(command, RunTask | Pause)


def _interrupts(command: Command) -> bool:
    return isinstance(command, Pause) and command.mode != "wait"

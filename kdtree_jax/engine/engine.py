"""The engine as its callers see it. Every method may be called from any thread."""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count, product, starmap
from typing import Any

from kdtree_jax.engine import commands
from kdtree_jax.engine.commands import Abort, Command, RunTask, Stop, Submit
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.inbox import Inbox, Outbox
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.hosts.agreement import Hosts
from kdtree_jax.hosts.job import Watchdog
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.runner.model_runner import ModelRunner

PATIENCE_SECONDS = 5.0  # for a thread that may hang in a collective, or wait for the waiter


class EngineClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the engine is closed")


class Engine:
    """Owns the engine thread, which runs until `close` or the program's exit."""

    def __init__(self, runner: ModelRunner, *, prefix_caching: bool = True) -> None:
        self.inbox = Inbox()
        self.hosts = Hosts()
        self.prefix_caching = prefix_caching
        runtime = runner.weights.target.runtime
        options = runtime, runner.buckets, runner.pages, runner.limits, prefix_caching
        self.hosts.agree("models or options", lambda: options, self._check_job)

        decide = partial(self.hosts.decide, while_waiting=self.inbox.check)
        self.loop = EngineLoop(runner, self._deliver, decide)  # other threads may only read it
        runner.on_progress = self._check_still_wanted
        runner.wait_for_hosts = partial(self.hosts.meet, self.inbox.check)
        self._callers = count()
        self._calling = threading.Lock()
        self._held = deque[Submit | RunTask | Abort]()  # behind a task that waits for its turn
        self._closed_callers: list[int] = []
        self._closing = False
        job = self.hosts.job
        self._watchdog = None if job is None else Watchdog(job, self.inbox.shut)
        self._thread = threading.Thread(target=self._run, name="kdtree-engine", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)

    def run_when_idle[T](self, name: str, task: Callable[[EngineLoop], T]) -> T:
        """Runs `task` in the engine thread, after earlier requests and before later ones."""
        outbox = Outbox(task=task)
        self.send(None, outbox, "calls", lambda: name, RunTask)
        return outbox.done.result()

    def warm_up(self) -> None:
        """Compiles and runs every program that traffic can need."""

        def warm_up(loop: EngineLoop) -> None:
            grammars = loop.runner.grammars
            if grammars is not None:
                grammars.index_vocabulary()
            buckets = loop.runner.buckets
            batches = starmap(Batch, product(buckets.batch_sizes, buckets.modes))
            loop.runner.prepare(batches, scoring=True, progress=self.hosts.leads)
            if not loop.runner.weights.on_gpu:  # there, compiling has done it
                loop.runner.rehearse()

        self.run_when_idle("warm_up", warm_up)

    def reset_prefix_cache(self) -> None:
        self.run_when_idle("reset_prefix_cache", lambda loop: loop.scheduler.pool.evict_unused())

    def close(self, *, patient: bool = True) -> None:
        """Ends unfinished requests with an error, and frees the device's memory."""
        if not self._closing:
            self._closing = True
            self.inbox.put(Stop())
        if not self.in_engine_thread:
            self._thread.join(None if patient and not self.hosts.job else PATIENCE_SECONDS)

    def join(self) -> None:
        """Waits until the engine is closed, by process 0 on several hosts. Raises if it failed."""
        self._thread.join()
        if not isinstance(self.inbox.failure, EngineClosedError):
            self.inbox.check()

    @property
    def in_engine_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def send(
        self,
        caller: int | None,
        outbox: Outbox,
        what: str | None,
        describe: Callable[[], Any],
        command: Callable[[int], Command],
    ) -> None:
        """Sends `command(caller)` once all hosts agree on `what`. None makes a new caller.

        Only process 0's inbox counts. The other hosts just listen for the results.
        """
        with self._calling:
            self.inbox.check()
            is_new = caller is None
            number = next(self._callers)  # with every call, so that a mismatch keeps hosts in step
            caller = number if caller is None else caller
            if is_new:
                self.inbox.register(caller, outbox)
            message = command(caller)
            try:
                if what is not None:
                    self.hosts.agree(what, lambda: [caller, describe()], self.inbox.check)
            except BaseException:
                if is_new:
                    self.inbox.finish(caller)
                raise
            if self.hosts.leads:
                self.inbox.put(message)

    def _run(self) -> None:
        try:
            while True:
                for command in self._next_commands():
                    self._accept(command)
                self._release_held()
                self._step()
                # Only now has the device ended the steps that were sent before these calls closed.
                while self._closed_callers:
                    self.inbox.finish(self._closed_callers.pop())
        except BaseException as error:
            self._end(error)

    def _next_commands(self) -> list[Command]:
        idle = self.loop.idle and not self._held

        def while_waiting() -> None:
            self.inbox.check()
            if idle and self._closing:  # a busy follower goes on, or process 0 would hang
                raise EngineClosedError

        take = partial(self.inbox.take, wait=idle)
        return self.hosts.decide(take, while_waiting, commands.to_json, commands.from_json)

    def _accept(self, command: Command) -> None:
        if isinstance(command, Stop):
            raise EngineClosedError
        if isinstance(command, Abort):  # at once, and again in its turn for what is still held
            self.loop.ledger.abort(*command)
        self._held.append(command)

    def _release_held(self) -> None:
        while self._held and (self.loop.idle or not isinstance(self._held[0], RunTask)):
            match self._held.popleft():
                case Submit(caller, first_index, requests):
                    for index, request in enumerate(requests, first_index):
                        self.loop.add(caller, index, *request)
                case Abort(caller, index):
                    self.loop.ledger.abort(caller, index)
                    if index is None:
                        self._closed_callers.append(caller)
                case RunTask(caller):
                    self._run_task(caller)

    def _run_task(self, caller: int) -> None:
        self.inbox.check()
        task = self.inbox.outboxes[caller].task
        assert task is not None
        try:
            self.inbox.finish(caller, task(self.loop))
        except Exception as error:
            if self.hosts.job:
                raise
            self.inbox.finish(caller, error=error)

    def _step(self) -> None:
        try:
            self.loop.step()
        except Exception as error:
            # One host cannot recover alone: the others have gone on, or hang in a collective.
            if self.hosts.job or isinstance(error, EngineClosedError):
                raise
            self.loop.recover(error)

    def _deliver(self, caller: int, deltas: list[Delta]) -> None:
        if (outbox := self.inbox.outboxes.get(caller)) is not None:
            outbox.deliver(deltas)

    def _end(self, error: BaseException) -> None:
        if (job := self.hosts.job) is not None and not isinstance(error, EngineClosedError):
            error = job.fail(f"{type(error).__name__}: {error}")
        self.inbox.shut(error)
        self.loop.grammar_queue.close()
        if self._watchdog is not None:
            self._watchdog.stop()
        if isinstance(error, EngineClosedError):
            self.hosts.leave()
            self.loop.runner.release()
            atexit.unregister(self._close_at_exit)

    def _check_job(self) -> None:
        if self.hosts.job is not None and (failure := self.hosts.job.failure()) is not None:
            raise failure

    def _check_still_wanted(self) -> None:
        self.inbox.check()
        if self._closing and not self.hosts.job:
            raise EngineClosedError

    def _close_at_exit(self) -> None:
        if (job := self.hosts.job) is not None and (error := getattr(sys, "last_exc", None)):
            job.fail(f"{type(error).__name__}: {error}")
        self.close()
        if self._watchdog is not None:
            self._watchdog.stop()

"""The engine as its callers see it. Every method may be called from any thread."""

import atexit
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count, product, starmap
from typing import Any

from kdtree_jax.engine import commands
from kdtree_jax.engine.command_queue import CommandQueue
from kdtree_jax.engine.commands import PAUSE_MODES, Command, Pause, Resume, RunTask, Stop
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.inbox import EngineClosedError, Inbox, Outbox
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.errors import require_choice
from kdtree_jax.hosts.agreement import Hosts
from kdtree_jax.hosts.job import Watchdog
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.runner.model_runner import ModelRunner

RESET_PREFIX_CACHE = "reset_prefix_cache"  # a named task
PATIENCE_SECONDS = 5.0  # for a thread that may hang in a collective, or wait for the waiter


class Engine:
    """Owns the engine thread, which runs until `close` or the program's exit."""

    def __init__(self, runner: ModelRunner, *, prefix_caching: bool = True) -> None:
        self.inbox = Inbox()
        self.hosts = Hosts()
        self.prefix_caching = prefix_caching
        runtime = runner.weights.target.runtime
        cache = runner.pages, runner.offloading, prefix_caching
        options = runtime, runner.buckets, cache, runner.limits
        self.hosts.agree("models or options", lambda: options, self._check_job)

        decide = partial(self.hosts.decide, while_waiting=self.inbox.check)
        self.loop = EngineLoop(runner, self._deliver, decide)  # other threads may only read it
        runner.on_progress = self._check_still_wanted
        runner.wait_for_hosts = partial(self.hosts.meet, self.inbox.check)
        self._callers = count()
        self._calling = threading.Lock()
        self._queue = CommandQueue(self.loop, self.inbox, can_recover=self.hosts.job is None)
        self.name_task(RESET_PREFIX_CACHE, EngineLoop.forget_prefixes)
        self._closing = False
        job = self.hosts.job
        self._watchdog = None if job is None else Watchdog(job, self.inbox.shut)
        self._thread = threading.Thread(target=self._run, name="kdtree-engine", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)

    def run_when_idle[T](self, name: str, task: Callable[[EngineLoop], T]) -> T:
        return self.run_task(name, task).result()

    def run_task[T](self, name: str, task: Callable[[EngineLoop], T]) -> Future[T]:
        """Runs `task` in the engine thread, after earlier requests and before later ones.

        It does not wait for paused requests.
        """
        outbox = Outbox(task=task)
        self.send(None, outbox, "calls", lambda: name, RunTask)
        return outbox.done

    def name_task(self, name: str, task: Callable[..., Any]) -> None:
        """Every host must name the same tasks, before any asks for one."""
        self._queue.named_tasks[name] = task

    def run_named(self, name: str, *arguments: Any, on_every_host: bool = True) -> Future[Any]:
        """As `run_task`, with `task(loop, *arguments)`. Process 0 may ask for it alone."""
        return self._control(lambda caller: RunTask(caller, name, arguments), on_every_host)

    def pause(self, mode: str, *, on_every_host: bool = True) -> Future[None]:
        """Done once the device is at rest. Later requests wait for `resume`."""
        require_choice("mode", mode, PAUSE_MODES)
        return self._control(lambda caller: Pause(caller, mode), on_every_host)

    def resume(self, *, on_every_host: bool = True) -> Future[None]:
        return self._control(Resume, on_every_host)

    def warm_up(self) -> None:
        """Compiles and runs every program that traffic can need."""

        def warm_up(loop: EngineLoop) -> None:
            grammars = loop.runner.grammars
            if grammars is not None:
                grammars.index_vocabulary()
            buckets = loop.runner.buckets
            batches = starmap(Batch, product(buckets.batch_sizes, buckets.modes))
            loop.runner.prepare(batches, scoring=True, images=True, progress=self.hosts.leads)
            if not loop.runner.weights.on_gpu:  # there, compiling has done it
                loop.runner.rehearse()

        self.run_when_idle("warm_up", warm_up)

    def reset_prefix_cache(self) -> None:
        self.run_named(RESET_PREFIX_CACHE).result()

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

    def _control(self, command: Callable[[int], Command], on_every_host: bool) -> Future[Any]:
        outbox = Outbox()
        what = "calls" if on_every_host else None
        self.send(None, outbox, what, lambda: commands.to_json([command(0)]), command)
        return outbox.done

    def _run(self) -> None:
        try:
            while True:
                self._queue.advance(self._next_commands())
        except BaseException as error:
            self._end(error)

    def _next_commands(self) -> list[Command]:
        idle = self._queue.idle

        def while_waiting() -> None:
            self.inbox.check()
            if idle and self._closing:  # a busy follower goes on, or process 0 would hang
                raise EngineClosedError

        take = partial(self.inbox.take, wait=idle)
        return self.hosts.decide(take, while_waiting, commands.to_json, commands.from_json)

    def _deliver(self, caller: int, deltas: list[Delta]) -> None:
        if (outbox := self.inbox.outboxes.get(caller)) is not None:
            outbox.deliver(deltas)

    def _end(self, error: BaseException) -> None:
        if (job := self.hosts.job) is not None and not isinstance(error, EngineClosedError):
            error = job.fail(f"{type(error).__name__}: {error}")
        self.inbox.shut(error)
        self.loop.grammar_queue.close()
        self.loop.image_feed.close()
        if self.loop.offloader is not None:
            self.loop.offloader.clear()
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

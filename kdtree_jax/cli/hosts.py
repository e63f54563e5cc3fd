"""Runs a command as one process of several, which start and end together."""

import argparse
import math
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

import jax
from tqdm import tqdm

from kdtree_jax.cli import process
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.hosts.job import Job, Watchdog

_HEARTBEAT_SECONDS = 20  # until JAX notices a process that was killed outright
_FAREWELL_SECONDS = 3
_watchdogs: list[Watchdog] = []


class Terminated(BaseException):
    """SIGTERM, as KeyboardInterrupt is SIGINT."""


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts (run the same command on each)").add_argument
    add("--coordinator-address", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", type=int)
    add("--process-id", type=int)


def join(args: argparse.Namespace) -> None:
    """Call this before anything touches a device."""
    given = [args.coordinator_address, args.num_processes, args.process_id]
    if given == [None] * 3:
        return
    if None in given:
        raise UserError("--coordinator-address, --num-processes and --process-id go together")
    if not args.coordinator_address.rpartition(":")[2].isdecimal():
        raise UserError(f"--coordinator-address must be HOST:PORT, got {args.coordinator_address}")
    require_int("--num-processes", args.num_processes, 1)
    require_int("--process-id", args.process_id, 0, args.num_processes - 1)
    _reserve_stdout()
    process.tune_alone()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        args.coordinator_address,
        args.num_processes,
        args.process_id,
        cluster_detection_method="deactivate",  # under Slurm it leaves each process one GPU
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    if (job := Job.of_several_hosts()) is not None:
        signal.signal(signal.SIGTERM, _raise_terminated)
        _watchdogs.append(Watchdog(job, lambda first: end_all(job, first.problem, first.status)))


def finish_together() -> None:
    """Waits for the others, so that a late failure on one is still the status of all."""
    if (job := Job.of_several_hosts()) is not None:
        job.meet("finished", math.inf)
        while _watchdogs:
            _watchdogs.pop().stop()


def end_all(job: Job, problem: str, status: int) -> NoReturn:
    """Every process prints the job's first failure, and exits with its status.

    An orderly exit would wait minutes for collectives that can no longer complete.
    """
    # This holds the progress bars' lock to the end, so no other thread draws or reports again.
    with tqdm.external_write_mode(sys.stderr):
        first = job.fail(problem, status)
        print(f"error: {first}", file=sys.stderr, flush=True)
        with suppress(jax.errors.JaxRuntimeError):
            # The store lives in process 0, so that one goes last.
            job.meet("ended", 0 if job.process else _FAREWELL_SECONDS)
        time.sleep(0 if job.process else 0.2)
        os._exit(first.status)


def _raise_terminated(*_: Any) -> NoReturn:
    raise Terminated


def _reserve_stdout() -> None:
    """Sends what native code prints, such as Gloo's and NCCL's greetings, to stderr."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", encoding=sys.stdout.encoding)
    os.dup2(sys.stderr.fileno(), descriptor)

"""Prepares measurements in several processes at once, then runs them one at a time.

Lowering a program for a GPU takes seconds of Python, which threads cannot share out.
"""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

# Calling it prepares; iterating over its result measures. It must pickle.
Job = Callable[[], Iterable[dict[str, Any]]]


def in_processes(jobs: Sequence[Job]) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipes = []
    workers = []
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=_work, args=(job, theirs), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send(None)
            yield from iter(pipe.recv, None)
        for pipe in pipes:
            pipe.send(None)
        for worker in workers:
            worker.join()
    except EOFError:
        raise ChildProcessError("a worker process failed; its error is above") from None
    finally:
        for worker in workers:
            worker.kill()


def _work(job: Job, parent: Connection) -> None:
    rows = job()
    parent.send(None)
    parent.recv()
    for row in rows:
        parent.send(row)
    parent.send(None)
    parent.recv()  # leaving now would disturb the next worker's timings

"""On several hosts only process 0 listens. A signal to any other one makes it drain."""

import asyncio
from contextlib import suppress

import jax

from kdtree_jax.hosts.job import Job

_FOLDER = "drain"


def ask_to_drain() -> None:
    if (job := Job.of_several_hosts()) is not None:
        with suppress(jax.errors.JaxRuntimeError):  # it has asked before
            job.put(f"{_FOLDER}/{job.process}", True)


async def asked_to_drain() -> bool:
    job = Job.of_several_hosts()
    return job is not None and bool(await asyncio.to_thread(job.values, _FOLDER))

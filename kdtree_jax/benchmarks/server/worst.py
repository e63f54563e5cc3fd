"""Eight of each of the costliest requests that we know, at once, beside a running stream."""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from kdtree_jax.benchmarks.server.harness import as_the_command_does, running
from kdtree_jax.benchmarks.server.stand_in import stand_in
from kdtree_jax.client.client import EngineClient

_MEMORY_CAP = 4 * 10**9  # above the idle server's


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    script = sys.executable, "-I", str(Path(__file__).with_name("worst_load.py"))
    with stand_in(args) as config:
        client = EngineClient(config)
        client.engine.warm_up()
        with running(client) as (_, port), as_the_command_does(), _memory_capped():
            command = *script, str(port), str(os.getpid()), *(args.kinds or ())
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
                yield from map(json.loads, load.stdout or ())
        client.close()
    if load.returncode:
        raise ChildProcessError("the load generator failed; its error is above")


@contextmanager
def _memory_capped() -> Iterator[None]:
    """An allocation past the cap fails. Grammars' processes have caps of their own."""
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    idle = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (idle + _MEMORY_CAP, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)

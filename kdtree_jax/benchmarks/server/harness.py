"""A server in a thread of this process, and a load generator in another process."""

import gc
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kdtree_jax.client.client import EngineClient
from kdtree_jax.server.listener import listen
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.options import SWITCH_SECONDS, ServerOptions
from kdtree_jax.server.server import Server

# Sends requests over so many connections. Returns the seconds, and a result for each request.
Send = Callable[[list[dict[str, Any]], int], tuple[float, list[dict[str, Any]]]]


@contextmanager
def running(client: EngineClient) -> Iterator[tuple[Server, int]]:
    """Yields the server and its port."""
    server = Server(client, ServedModel.read(client.config, ["bench"]), ServerOptions())
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(None, server.serve_on, "kdtree-server", [listener], daemon=True)
        thread.start()
        try:
            yield server, listener.getsockname()[1]
        finally:
            server.stop(now=True)
            thread.join()


@contextmanager
def as_the_command_does() -> Iterator[None]:
    """The interpreter's settings under `serve`, which a user of `LLM` would not have."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual)


@contextmanager
def serving(client: EngineClient) -> Iterator[tuple[Server, Send]]:
    script = sys.executable, "-I", str(Path(__file__).with_name("load.py"))
    with (
        running(client) as (server, port),
        subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load,
    ):

        def send(requests: list[dict[str, Any]], connections: int) -> tuple[float, list[Any]]:
            assert load.stdin is not None and load.stdout is not None
            job = {"port": port, "connections": connections, "requests": requests}
            with as_the_command_does():
                print(json.dumps(job), file=load.stdin, flush=True)
                line = load.stdout.readline()
            if not line:
                raise ChildProcessError("the load generator failed; its error is above")
            report = json.loads(line)
            return report["seconds"], report["results"]

        try:
            yield server, send
        finally:
            load.kill()

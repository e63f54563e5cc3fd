"""The same streams with the log and the metrics, and without them, in turns on one server."""

import argparse
import logging
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple
from unittest import mock

from kdtree_jax.benchmarks.server.harness import serving
from kdtree_jax.benchmarks.server.streams import over_http, set_up
from kdtree_jax.cli.log import BackgroundHandler
from kdtree_jax.errors import require_int
from kdtree_jax.server.server import Server

_SECONDS_BETWEEN_SCRAPES = 1
_SERVERS_THREADS = "kdtree-server", "kdtree-prepare", "kdtree-log"


class _Turn(NamedTuple):
    rate: float  # tokens a second
    cpu_seconds: float  # of the server's own threads
    log_lines: int
    tokens_counted: int


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    repeats = require_int("--repeats", args.repeats, 1)
    client, prompts, params = set_up(args)
    turns: dict[bool, list[_Turn]] = {False: [], True: []}
    with serving(client) as (server, send), tempfile.TemporaryFile() as log:
        handler = BackgroundHandler(log.fileno())

        def take_turn(observes: bool) -> _Turn:
            metrics = server.service.metrics
            counted = metrics.totals["generation_tokens"]
            log.seek(0)
            log.truncate()
            with _observed(server, handler) if observes else _unobserved(server):
                start = _server_cpu_seconds()
                rate = over_http(send, prompts, params, args.streams)
                while server.server_state.tasks:  # a request is logged after its reply is sent
                    time.sleep(0.001)
                handler.flush()
                cpu_seconds = _server_cpu_seconds() - start
            log.seek(0)
            lines = log.read().count(b" POST ")
            return _Turn(rate, cpu_seconds, lines, metrics.totals["generation_tokens"] - counted)

        take_turn(False)  # fills the prefix cache, and starts the threads
        for repeat in range(repeats):
            for observes in (False, True) if repeat % 2 else (True, False):
                turns[observes].append(take_turn(observes))
    client.close()

    tokens = len(prompts) * params.max_tokens
    plain_rate = statistics.median(turn.rate for turn in turns[False])
    plain_cpu = statistics.median(turn.cpu_seconds for turn in turns[False])
    for observes, own in turns.items():
        rates = [turn.rate for turn in own]
        cpu_seconds = statistics.median(turn.cpu_seconds for turn in own)
        yield {
            "log and metrics": "on" if observes else "off",
            "tokens/s": round(statistics.median(rates)),
            "slowest": round(min(rates)),
            "fastest": round(max(rates)),
            "% of off": 100 * statistics.median(rates) / plain_rate,
            "server CPU ms": 1e3 * cpu_seconds,
            "more CPU, % of a run": 100 * (cpu_seconds - plain_cpu) * plain_rate / tokens,
            "log lines": own[-1].log_lines,
            "tokens counted": own[-1].tokens_counted,
        }


@contextmanager
def _observed(server: Server, handler: logging.Handler) -> Iterator[None]:
    """As under the command, with a monitor that reads the metrics."""
    logger = logging.getLogger("kdtree_jax.server")
    over = threading.Event()

    def scrape() -> None:
        with closing(HTTPConnection(*server.servers[0].sockets[0].getsockname())) as connection:
            while not over.wait(_SECONDS_BETWEEN_SCRAPES):
                connection.request("GET", "/metrics")
                connection.getresponse().read()

    monitor = threading.Thread(target=scrape)
    level = logger.level
    logger.setLevel(logging.INFO)
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        monitor.start()
        try:
            yield
        finally:
            over.set()
            monitor.join()
            logger.setLevel(level)


@contextmanager
def _unobserved(server: Server) -> Iterator[None]:
    """Requests still get ids. The log is off by its level, as in any program that sets none."""

    def nothing(*_: Any) -> None:
        pass

    def no_observer(*_: Any) -> Any:
        return nothing

    unused: Any = {"observer": no_observer, "count_aborts": nothing, "count_reply": nothing}
    with mock.patch.multiple(server.service.metrics, **unused):
        yield


def _server_cpu_seconds() -> float:
    """Far steadier than a rate. These threads share the interpreter with the engine's."""
    threads = (each for each in threading.enumerate() if each.name.startswith(_SERVERS_THREADS))
    clocks = (time.pthread_getcpuclockid(each.ident) for each in threads if each.ident)
    return sum(map(time.clock_gettime, clocks))

"""Runs the application, watches the engine, and drains."""

import logging
import signal
import socket
import time
from types import FrameType

import uvicorn

from kdtree_jax.client.client import EngineClient
from kdtree_jax.server import followers
from kdtree_jax.server.app import make_app
from kdtree_jax.server.connection import http_config
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.listener import url_of
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.options import ServerOptions
from kdtree_jax.server.request_log import LogRequests
from kdtree_jax.server.service import Service

_log = logging.getLogger(__name__)
_TICKS_BETWEEN_REPORTS = 100  # uvicorn ticks ten times a second


class Server(uvicorn.Server):
    """In the main thread, SIGTERM and SIGINT call `stop`."""

    def __init__(self, client: EngineClient, model: ServedModel, options: ServerOptions) -> None:
        self.service = Service(client, model, options)
        self.app = make_app(self.service)
        self._deadline: float | None = None
        self._reported = dict(self.service.metrics.totals)
        super().__init__(http_config(LogRequests(self.app, options.secrets)))

    def serve_on(self, listener: socket.socket) -> None:
        """Returns when it has drained, or the engine has died."""
        self.run([listener])
        self.service.preparers.close()

    def stop(self, *, now: bool = False) -> None:
        """Refuses new requests, and lets the others finish. Any thread may call it."""
        if now or self._deadline is None:
            self._deadline = time.monotonic() + (0 if now else self.service.options.drain_seconds)
        self.service.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the wait. SIGTERM often comes twice, from a launcher as well."""
        self.stop(now=sig == signal.SIGINT and self.service.draining)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            _log.info("serving %s at %s", self.service.model.name, url_of(listener))

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to shut down."""
        await super().on_tick(counter)
        service = self.service
        service.health.look()
        if counter % _TICKS_BETWEEN_REPORTS == 0:
            self._report()
        if service.health.is_dead:
            service.end_all(HttpError(500, str(service.health.problem)))
            return True
        if self._deadline is None:
            if await followers.asked_to_drain():
                self.stop()
            return False
        if time.monotonic() < self._deadline:
            return not service.open
        service.end_all(HttpError(503, "the server shut down before the end", "shutting_down"))
        return True

    def _report(self) -> None:
        """Logs the work since the last report, if there was any."""
        totals = self.service.metrics.totals
        new = {name: total - self._reported[name] for name, total in totals.items()}
        self._reported = dict(totals)
        if (problem := self.service.health.problem) is not None:
            _log.error("%s", problem)
        elif any(new.values()):
            line = (
                f"{new['prompt_tokens']:,} prompt tokens ({new['prefix_cache_hits']:,} cached), "
                f"{new['generation_tokens']:,} generated, {self.service.places_taken} under way"
            )
            if trees := new["spec_decode_num_drafts"]:
                length = 1 + new["spec_decode_num_accepted_tokens"] / trees
                line += f", acceptance length {length:.2f}"
            _log.info("%s", line)

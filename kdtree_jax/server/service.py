"""What all requests share, and the limits on how many get in."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

from kdtree_jax.client.async_submission import AsyncSubmission
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.health import Health
from kdtree_jax.server.metrics import Metrics
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.open_request import OpenRequest
from kdtree_jax.server.options import ServerOptions
from kdtree_jax.server.preparers import Preparers
from kdtree_jax.server.request_log import Record
from kdtree_jax.server.uploads import Uploads


class Service:
    def __init__(self, client: EngineClient, model: ServedModel, options: ServerOptions) -> None:
        self.model = model
        self.options = options
        self.metrics = Metrics(client, model.name)
        self.health = Health(client, self.metrics, options.stall_seconds)
        image_bytes = options.max_image_bytes if model.inputs.blueprint.images else 0
        self.uploads = Uploads(options.max_body_bytes, image_bytes)
        self.preparers = Preparers()
        self.open: set[OpenRequest] = set()
        self.draining = False
        self.client = client
        self._places = client.config.buckets.max_num_seqs + options.max_queued_requests

    @property
    def places_taken(self) -> int:
        return sum(request.places for request in self.open)

    def check(self) -> None:
        """Raises if a new request would be in vain."""
        if self.draining:
            raise HttpError(503, "the server is shutting down", "shutting_down")
        if (problem := self.health.problem) is not None:
            raise HttpError(503, problem, "unhealthy")

    def admit(self, record: Record) -> AbstractAsyncContextManager[OpenRequest]:
        self.check()
        return self.track(record)

    @asynccontextmanager
    async def track(self, record: Record) -> AsyncIterator[OpenRequest]:
        """A drain waits for the block, and ends it with an error when its time is up."""
        request = OpenRequest(record)
        self.open.add(request)
        try:
            async with request.running():
                yield request
        finally:
            self.open.remove(request)

    def require_places(self, request: OpenRequest, count: int) -> None:
        """There is one for each slot of the engine, and one for each output that may wait."""
        if count > self._places:  # trying again would never help
            raise HttpError(
                400,
                f"the request asks for {count:,} outputs, and this server holds {self._places:,} "
                "(--max-num-seqs and --max-queued-requests); split it",
            )
        if self.places_taken - request.places + count > self._places:
            raise HttpError(503, "the queue is full; try again later", "queue_full")

    @contextmanager
    def submit(
        self, request: OpenRequest, outputs: list[OutputProcessor], tenant: str | None
    ) -> Iterator[AsyncSubmission]:
        """However the block is left, nothing of the request stays in the engine."""
        self.require_places(request, len(outputs))
        observe = self.metrics.observer(request.record)
        request.submission = self.client.submit_async(outputs, observe, tenant)
        try:
            yield request.submission
        finally:
            request.submission.close()
            self.metrics.count_aborts(outputs)

    def end_all(self, error: HttpError) -> None:
        for request in self.open:
            request.end(error)

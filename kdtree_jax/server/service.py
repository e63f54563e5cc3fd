"""What all requests share, and the door that they come in by."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kdtree_jax.engine.engine import Engine
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.generation import Generation
from kdtree_jax.server.health import Health
from kdtree_jax.server.metrics import Metrics
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.options import ServerOptions
from kdtree_jax.server.places import Places

_PREPARERS = 8  # more would only crowd the engine thread out of the interpreter


class Service:
    def __init__(self, engine: Engine, model: ServedModel, options: ServerOptions) -> None:
        self.engine = engine
        self.model = model
        self.options = options
        self.metrics = Metrics(engine, model.name)
        self.health = Health(engine, self.metrics, options.stall_seconds)
        self.places = Places(engine.loop.runner.buckets.max_num_seqs + options.max_queued_requests)
        # Not the event loop's own pool, where running streams render their log-probabilities.
        self.preparers = ThreadPoolExecutor(_PREPARERS, "kdtree-prepare")
        self.open: set[Generation] = set()  # until their replies are sent
        self.draining = False

    def check(self) -> None:
        """Raises if a new request would be in vain."""
        if self.draining:
            raise HttpError(503, "the server is shutting down", "shutting_down")
        if (problem := self.health.problem) is not None:
            raise HttpError(503, problem, "unhealthy")

    @contextmanager
    def admit(self) -> Iterator[Generation]:
        """However the block is left, nothing of the request stays in the engine."""
        self.check()
        generation = Generation(self.engine, self.places, self.metrics)
        self.open.add(generation)
        try:
            yield generation
        finally:
            self.open.remove(generation)
            generation.close()

    def end_all(self, error: HttpError) -> None:
        for generation in self.open:
            generation.end(error)

"""Bounds the work that the server has accepted."""

from kdtree_jax.server.errors import HttpError


class Places:
    """One for each slot of the engine, and one for each request that may wait for a slot."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.taken = 0

    def take(self, count: int, *, held: int = 0) -> None:
        """Gives a request `count` places in all, of which it has `held`."""
        if count > self.size:  # trying again would never help
            raise HttpError(
                400,
                f"the request asks for {count:,} outputs, and this server holds {self.size:,} "
                "(--max-num-seqs and --max-queued-requests); split it",
            )
        if self.taken - held + count > self.size:
            raise HttpError(503, "the queue is full; try again later", "queue_full")
        self.taken += count - held

    def give_back(self, count: int) -> None:
        self.taken -= count

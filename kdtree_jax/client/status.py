"""What the engine is doing, as another thread sees it."""

from typing import NamedTuple

from kdtree_jax.engine.engine import Engine


class EngineStatus(NamedTuple):
    running: int
    waiting: int  # for a slot, or for a grammar
    cache_usage: float  # the share of pages in use
    prefill_tokens: int  # computed since the start
    is_stepping: bool  # it has work, and is not compiling
    failure: BaseException | None  # that ended it
    refusal: Exception | None  # why it takes no request: an update has failed midway
    is_paused: bool
    weight_version: str

    @classmethod
    def of(cls, engine: Engine) -> "EngineStatus":
        """It takes no lock, so the fields may be a step apart."""
        loop = engine.loop
        scheduler = loop.scheduler
        running = len(scheduler.running)
        calls = list(loop.ledger.unfinished.values())  # a copy, since the engine thread changes it
        return cls(
            running=running,
            waiting=max(sum(map(len, calls)) - running, 0),
            cache_usage=1 - scheduler.pool.free / scheduler.pool.size,
            prefill_tokens=loop.counters.prefill_tokens,
            is_stepping=not (loop.at_rest or loop.runner.compiling),
            failure=engine.inbox.failure,
            refusal=loop.refusal,
            is_paused=loop.paused,
            weight_version=loop.ledger.weight_version,
        )

"""Each case yields what it measured: the work, a figure and its unit."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from kdtree_jax.benchmarks.serving.cases import Results
from kdtree_jax.benchmarks.serving.traffic import Traffic
from kdtree_jax.client.call import Call
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.engine.offloading import Offloader
from pallas_kernels.attention.geometry import PAGE_SIZE

_AGENTS = 32
_ADDED, _REPLY = 256, 32  # tokens in an agent's turn


def one_return(traffic: Traffic) -> Results:
    """The pool holds one history, so each of two sends the other to the host."""
    history, other = traffic.text(65_536), traffic.text(65_536)
    seconds, _ = traffic.timed([traffic.request(history)])
    yield f"first token after {len(history)} new tokens", 1e3 * seconds, "ms"
    _untimed(traffic, [other])
    offloader = _offloader(traffic)

    def turn_ms(prefix: list[int]) -> float:
        return 1e3 * traffic.timed([traffic.request(prefix + traffic.text(500))])[0]

    before = offloader.loaded_tokens
    work = f"the same and {traffic.length(500)} more"
    yield f"{work}, from the host, while the other goes there", turn_ms(history), "ms"
    yield "tokens that came from the host", offloader.loaded_tokens - before, "tokens"
    times = [turn_ms(each) for each in [other, history] * traffic.repeats]
    yield f"{work}, from the host, which has both", statistics.median(times), "ms"
    times = [turn_ms(history) for _ in range(traffic.repeats)]
    yield f"{work}, from the device", statistics.median(times), "ms"
    for source, prefix in ("device", history), ("host", other):
        with _stream(traffic) as pauses:
            yield f"beside a stream, from the {source}", turn_ms(prefix), "ms"
        yield "the stream's longest pause", 1e3 * max(pauses), "ms"


def agents(traffic: Traffic, history: int) -> Results:
    """All send a turn at once, in a new order each time, and keep their replies."""
    histories = [traffic.text(history) for _ in range(_AGENTS)]
    pools = sum(map(len, histories)) / (traffic.config.plan.pages * PAGE_SIZE)
    _untimed(traffic, histories)
    work = f"{_AGENTS} agents whose histories are {pools:.1f} times the pool"
    yield from _turn_rate(traffic, histories, traffic.repeats, f"{work}, with offloading")
    # This way is slow, so it takes one turn, from the average length of the turns above.
    length = traffic.length(history + (traffic.repeats - 1) * (_ADDED + _REPLY) // 2)
    histories = [each[:length] for each in histories]
    with _without_offloading(traffic):
        yield from _turn_rate(traffic, histories, 1, f"{work}, without")


def fitting(traffic: Traffic) -> Results:
    """No page is needed again once it is evicted, so every copy is wasted. The two ways take turns,
    so that a change in the card's speed hits both."""
    slots = traffic.config.buckets.max_num_seqs

    def seconds() -> float:
        histories = [traffic.text(2048) for _ in range(slots)]
        return sum(_turn(traffic, histories)[0] for _ in range(2))

    _untimed(traffic, [traffic.text(65_536)])  # so that each new page evicts one that is saved
    before = _offloader(traffic).saved_bytes
    on, off = [], []
    for _ in range(traffic.repeats):
        on.append(seconds())
        with _without_offloading(traffic):
            off.append(seconds())
    work = f"{slots} new conversations of 2 turns"
    yield f"{work}, with offloading", 1e3 * statistics.median(on), "ms"
    yield f"{work}, without", 1e3 * statistics.median(off), "ms"
    saved = (_offloader(traffic).saved_bytes - before) / traffic.repeats
    yield "what they sent to the host", saved / 1e6, "MB"


def _turn_rate(traffic: Traffic, histories: list[list[int]], turns: int, work: str) -> Results:
    seconds, hits = zip(*(_turn(traffic, histories) for _ in range(turns)), strict=True)
    yield work, 60 * turns * len(histories) / sum(seconds), "turns a minute"
    yield "their prompt tokens from the cache", 100 * statistics.mean(hits), "%"


def _turn(traffic: Traffic, histories: list[list[int]]) -> tuple[float, float]:
    """Adds a turn to each history. Returns its seconds, and the share of prompts that hit."""
    random.Random(len(histories[0])).shuffle(histories)
    prompts = [history + traffic.text(_ADDED) for history in histories]
    seconds, replies = traffic.timed([traffic.request(p, traffic.length(_REPLY)) for p in prompts])
    histories[:] = [p + reply.token_ids for p, reply in zip(prompts, replies, strict=True)]
    return seconds, sum(reply.stats.cached_tokens for reply in replies) / sum(map(len, prompts))


def _untimed(traffic: Traffic, prompts: list[list[int]]) -> None:
    list(traffic.client.complete(map(traffic.request, prompts)))


def _offloader(traffic: Traffic) -> Offloader:
    offloader = traffic.client.engine.loop.offloader
    assert offloader is not None
    return offloader


@contextmanager
def _without_offloading(traffic: Traffic) -> Iterator[None]:
    """The engine then runs as one without the option, and a second pool need not fit."""

    def use(offloader: Offloader | None) -> None:
        def task(loop: EngineLoop) -> None:
            loop.offloader = offloader
            loop.scheduler.pool.host = None if offloader is None else offloader.pages

        traffic.client.engine.run_when_idle("switch", task)

    offloader = _offloader(traffic)
    use(None)
    yield
    use(offloader)


@contextmanager
def _stream(traffic: Traffic) -> Iterator[list[float]]:
    """Runs one meanwhile. Afterwards the list has the seconds between its deltas."""
    arrivals: list[float] = []
    pauses: list[float] = []
    stream = Call(traffic.client.engine, lambda _: arrivals.append(time.perf_counter()))
    stream.submit([traffic.request(traffic.text(128), traffic.length(1024))])
    _untimed(traffic, [traffic.text(128)])  # the stream is running after this
    yield pauses
    pauses += (later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()]))
    stream.close()

"""Many mixed requests through a small page pool: time, memory, and equality with solo runs."""

import argparse
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import require_int
from kdtree_jax.layers.cache import pages_for
from pallas_kernels.attention.geometry import PAGE_SIZE

_LONGEST_PROMPT = 150  # three pages
_PREFIXES = 3  # that prompts start with
_CHECKS = 20  # solo runs for each row
_SETTINGS: list[dict[str, Any]] = [
    {},
    {"temperature": 1.0, "top_p": 0.95},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 1.2, "min_p": 0.05, "logprobs": True},
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--num-requests", type=int, default=2000, help="a tenth as many run first, to compare")
    add("--max-tokens", type=int, default=16, help="each request's limit is drawn up to this")
    add("--pages", type=int, default=10, help="the pool, in pages of 64 tokens")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    most = require_int("--num-requests", args.num_requests, 10)
    longest = _LONGEST_PROMPT + require_int("--max-tokens", args.max_tokens, 1)
    pages = require_int("--pages", args.pages, pages_for(longest))
    pool = {"max_cache_tokens": pages * PAGE_SIZE, "max_model_len": args.max_model_len or longest}
    config = make_config(argparse.Namespace(**vars(args) | pool))
    client = EngineClient(config)
    client.engine.warm_up()  # compiled programs take memory
    first_seconds = None

    def request(index: int) -> Request:
        return _request(config, index, args.max_tokens)

    def alone(index: int) -> list[int]:
        client.engine.reset_prefix_cache()
        return next(client.complete([request(index)])).token_ids

    for count in most // 10, most:
        sampled = [index for index in range(count) if index % len(_SETTINGS)]
        checked = dict.fromkeys(random.Random(0).sample(sampled, min(_CHECKS, len(sampled))))
        totals = Counter[str]()
        resident = []
        start = time.perf_counter()
        for index, completion in enumerate(client.complete(map(request, range(count)))):
            totals["tokens"] += len(completion.token_ids)
            totals["cached tokens"] += completion.stats.cached_tokens
            totals["preemptions"] += completion.stats.preemptions
            if index in checked:
                checked[index] = completion.token_ids
            if index in (count // 10, count - 1):
                resident.append(_megabytes_in_use())
        seconds = time.perf_counter() - start
        first_seconds = first_seconds or seconds
        free = client.engine.run_when_idle("count", lambda loop: loop.scheduler.pool.free)
        yield {
            "requests": count,
            **totals,
            "seconds": seconds,
            "x the first": seconds / first_seconds,
            "MB after a tenth": resident[0],
            "MB at the end": resident[-1],
            "pages lost": config.plan.pages - free,
            "checked": len(checked),
            "equal to solo": sum(alone(index) == ids for index, ids in checked.items()),
        }


def _request(config: EngineConfig, index: int, max_tokens: int) -> Request:
    rng = random.Random(index)
    vocabulary = range(config.blueprint.target.config.vocab_size)
    params = SamplingParams(
        **_SETTINGS[index % len(_SETTINGS)],
        max_tokens=rng.randint(1, max_tokens),
        stop_token_ids=rng.sample(vocabulary, rng.randrange(8)),
        seed=index,
    )
    shared = random.Random(rng.randrange(_PREFIXES)).choices(vocabulary, k=_LONGEST_PROMPT)
    length = rng.randint(1, _LONGEST_PROMPT)
    own = rng.randint(0, length)
    return config.inputs.request(shared[: length - own] + rng.choices(vocabulary, k=own), params)


def _megabytes_in_use() -> int:
    """On the host and on the first device."""
    device = jax.local_devices()[0].memory_stats() or {}
    return (psutil.Process().memory_info().rss + device.get("bytes_in_use", 0)) // 10**6

"""Many mixed requests through a small page pool: time, memory, and equality with solo runs."""

import argparse
import random
import time
from collections.abc import Iterator
from dataclasses import replace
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

_LONGEST_PROMPT = 150  # two chunks of prefill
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
    config = make_config(args)
    config = replace(config, plan=replace(config.plan, pages=min(pages, config.plan.pages)))
    client, first_seconds = EngineClient(config), None

    def request(index: int) -> Request:
        return _request(config, index, args.max_tokens)

    # Compiled programs take memory, so both batch sizes are compiled first.
    brief = Request([0], SamplingParams(max_tokens=2, logprobs=True))
    for batch in 1, config.buckets.max_num_seqs:
        list(client.complete([brief] * batch))
    for count in most // 10, most:
        sampled = [index for index in range(count) if index % len(_SETTINGS)]
        checked = dict.fromkeys(random.Random(0).sample(sampled, min(_CHECKS, len(sampled))))
        programs, tokens, resident = client.engine.programs, 0, []
        start = time.perf_counter() - programs.compile_seconds
        for index, completion in enumerate(client.complete(map(request, range(count)))):
            tokens += len(completion.token_ids)
            if index in checked:
                checked[index] = completion.token_ids
            if index in (count // 10, count - 1):
                resident.append(_megabytes_in_use())
        seconds = time.perf_counter() - programs.compile_seconds - start
        first_seconds = first_seconds or seconds
        solo = {index: next(client.complete([request(index)])).token_ids for index in checked}
        yield {
            "requests": count,
            "tokens": tokens,
            "seconds": seconds,
            "x the first": seconds / first_seconds,
            "MB after a tenth": resident[0],
            "MB at the end": resident[-1],
            "pages lost": config.plan.pages - len(client.engine.scheduler.free_pages),
            "checked": len(checked),
            "equal to solo": sum(solo[index] == ids for index, ids in checked.items()),
        }


def _request(config: EngineConfig, index: int, max_tokens: int) -> Request:
    rng, vocabulary = random.Random(index), range(config.blueprint.target.config.vocab_size)
    params = SamplingParams(
        **_SETTINGS[index % len(_SETTINGS)],
        max_tokens=rng.randint(1, max_tokens),
        stop_token_ids=rng.sample(vocabulary, rng.randrange(8)),
        seed=index,
    )
    return config.inputs.request(rng.choices(vocabulary, k=rng.randint(1, _LONGEST_PROMPT)), params)


def _megabytes_in_use() -> int:
    """On the host and on the first device."""
    device = jax.local_devices()[0].memory_stats() or {}
    return (psutil.Process().memory_info().rss + device.get("bytes_in_use", 0)) // 10**6

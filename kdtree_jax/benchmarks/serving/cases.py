"""Each case yields what it measured: the work, a figure and its unit."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from kdtree_jax.benchmarks.serving.traffic import Traffic
from kdtree_jax.client.call import Call
from kdtree_jax.engine.request import Request

CROWD = 32
CONVERSATIONS = 16
_TURNS = 8
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
_ROUND_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "with penalties and 5 alternatives": _PENALTIES | {"logprobs": 5},
}
Results = Iterator[tuple[str, float, str]]


def one_prompt(traffic: Traffic) -> Results:
    for tokens in 128, 512, 600, 2048, 8192:
        ms = traffic.median_ms(tokens)
        yield f"first token after {traffic.length(tokens)} tokens", ms, "ms"


def burst(traffic: Traffic) -> Results:
    ms = traffic.median_ms(128, prompts=CROWD)
    yield f"{CROWD} prompts of {traffic.length(128)} at once", ms, "ms"


def next_turn(traffic: Traffic) -> Results:
    history = traffic.text(65_536)
    seconds, _ = traffic.timed([traffic.request(history)])
    yield f"first token after {len(history)} new tokens", 1e3 * seconds, "ms"
    ms = traffic.median_ms(500, prefix=history)
    yield f"the same cached, and {traffic.length(500)} more", ms, "ms"


def pause(traffic: Traffic) -> Results:
    yield from _pause_during(traffic, CROWD, 8192)
    yield from _pause_during(traffic, 1, 65_536)


def _pause_during(traffic: Traffic, count: int, tokens: int) -> Results:
    """The stream's deltas are timed as the engine hands them over, so it needs no tokenizer."""
    arrivals: list[float] = []
    stream = Call(traffic.client.engine, lambda _: arrivals.append(time.perf_counter()))
    stream.submit([traffic.request(traffic.text(128), traffic.config.plan.max_model_len)])
    prompts = [traffic.request(traffic.text(tokens)) for _ in range(count)]
    traffic.timed([traffic.request(traffic.text(128))])  # the stream is running after this
    seconds, _ = traffic.timed(prompts)
    end = time.perf_counter()
    stream.close()
    gaps = [later - earlier for earlier, later in pairwise([*arrivals, end])]
    work = f"{count} prompt(s) of {traffic.length(tokens)}"
    yield f"a stream's longest pause during {work}", 1e3 * max(gaps), "ms"
    yield f"those {work}", seconds, "s"


def agents(traffic: Traffic) -> Results:
    """The conversations take their turns together. Each keeps its replies in its history."""
    for caching in True, False:
        traffic.client.engine.prefix_caching = caching
        histories = [traffic.text(2048)] * CONVERSATIONS
        seconds = 0.0
        prompt_tokens = 0
        cached_tokens = 0
        for _ in range(_TURNS):
            prompts = [history + traffic.text(256) for history in histories]
            elapsed, replies = traffic.timed(
                [traffic.request(p, traffic.length(32)) for p in prompts]
            )
            histories = [p + reply.token_ids for p, reply in zip(prompts, replies, strict=True)]
            seconds += elapsed
            prompt_tokens += sum(map(len, prompts))
            cached_tokens += sum(reply.stats.cached_tokens for reply in replies)
        work = (
            f"{CONVERSATIONS} conversations of {_TURNS} turns, cache {'on' if caching else 'off'}"
        )
        yield work, seconds, "s"
        yield "their prompt tokens from the cache", 100 * cached_tokens / prompt_tokens, "%"
    traffic.client.engine.prefix_caching = traffic.config.prefix_caching


def scoring(traffic: Traffic) -> Results:
    work = f"prefill of {traffic.length(8192)} tokens"
    yield work, traffic.median_ms(8192), "ms"
    yield f"{work}, scored with 5 alternatives", traffic.median_ms(8192, prompt_logprobs=5), "ms"


def penalties(traffic: Traffic) -> Results:
    """The kinds of request take turns, so that a change in the card's speed hits them all."""
    prompt = traffic.text(4096)

    def round_ms(settings: dict[str, Any]) -> float:
        _, [completion] = traffic.timed([traffic.request(prompt, traffic.length(96), **settings)])
        stats = completion.stats
        assert stats.acceptance_length and stats.generation_tps
        return 1e3 * stats.acceptance_length / stats.generation_tps

    turns = [list(map(round_ms, _ROUND_SETTINGS.values())) for _ in range(traffic.repeats)]
    for name, times in zip(_ROUND_SETTINGS, zip(*turns, strict=True), strict=True):
        yield f"a round at {len(prompt)} tokens, {name}", statistics.median(times), "ms"


def samples(traffic: Traffic) -> Results:
    counters = traffic.client.engine.loop.counters
    before = counters.prefill_tokens
    traffic.timed([traffic.request(traffic.text(500), n=CONVERSATIONS)])
    work = f"prefill for {CONVERSATIONS} samples of {traffic.length(500)} tokens"
    yield work, counters.prefill_tokens - before, "tokens"


def early_stop(traffic: Traffic) -> Results:
    """Each request stops at a token of its own greedy output. Run it with a small pool."""
    trial = [traffic.request(traffic.text(16), max_tokens=24) for _ in range(CROWD)]
    stops = [completion.token_ids[-1:] for completion in traffic.timed(trial)[1]]

    def limited_to(max_tokens: int) -> list[Request]:
        return [
            each._replace(params=replace(each.params, max_tokens=max_tokens, stop_token_ids=stop))
            for each, stop in zip(trial, stops, strict=True)
        ]

    limits = 32, traffic.config.plan.max_model_len - len(trial[0].prompt_ids)
    turns = [[traffic.timed(limited_to(n))[0] for n in limits] for _ in range(traffic.repeats)]
    for limit, seconds in zip(limits, zip(*turns, strict=True), strict=True):
        work = f"{CROWD} requests that stop early, max_tokens {limit}"
        yield work, 1e3 * statistics.median(seconds), "ms"

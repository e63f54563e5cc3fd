"""Prometheus metrics. They have vLLM's names, so that its dashboards and benchmark read them."""

import asyncio
import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.client.submission import Observer
from kdtree_jax.engine.delta import Delta

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Output tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "num_preemptions": "Times that a request gave up its slot.",
    "spec_decode_num_drafts": "Trees that were verified.",
    "spec_decode_num_draft_tokens": "Nodes of those trees, besides their roots.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were emitted.",
}


class Metrics:
    """Only the event loop writes them. What changes with every step is kept in plain integers."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self.deltas = 0
        self.totals = dict.fromkeys(_COUNTERS, 0)
        self._client = client
        self._model_name = model_name
        self._rounds_by_length = collections.Counter[int]()  # the tokens that a tree emitted
        self._finishes = dict.fromkeys(["stop", "length", "abort"], 0)
        self._deepest = client.config.buckets.shapes[-1].longest_path - 1

        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival.")
        self._pause = self._histogram("inter_token_latency_seconds", "Between two chunks.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._prompts = self._histogram("request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._outputs = self._histogram("request_generation_tokens", "Output lengths.", _TOKENS)
        self._replies = Counter(
            "http_requests", "POST requests.", ["handler", "status"], registry=self.registry
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def observer(self, arrival: float) -> Observer:
        """Counts one request's outputs. `arrival` is in the event loop's time."""
        clock = asyncio.get_running_loop().time  # it stands still while a chunk's deltas are read
        last_chunk: dict[int, float] = {}  # by the id of each output that has started

        def observe(output: OutputProcessor, delta: Delta, kept_tokens: int) -> None:
            self._count_delta(delta, kept_tokens)
            if not output.started:
                return
            now = clock()
            if id(output) not in last_chunk:
                self._count_start(output, now - arrival)
            elif (pause := now - last_chunk[id(output)]) > 0:
                self._pause.observe(pause)
            last_chunk[id(output)] = now
            if output.finish_reason is not None:
                self._count_finish(output, now - arrival)

        return observe

    def count_aborts(self, outputs: list[OutputProcessor]) -> None:
        self._finishes["abort"] += sum(each.finish_reason in (None, "error") for each in outputs)

    def count_reply(self, path: str, status: int) -> None:
        self._replies.labels(path, status).inc()

    def collect(self) -> Iterator[Metric]:
        """Prometheus's library calls this for each scrape."""
        status = self._client.status()
        in_use = status.cache_usage
        yield self._gauge("num_requests_running", "That have a slot.", status.running)
        yield self._gauge("num_requests_waiting", "That wait for one.", status.waiting)
        yield self._gauge("kv_cache_usage_perc", "The share of pages in use, up to 1.", in_use)
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
            counter.add_metric([self._model_name], self.totals[name])
            yield counter
        yield self._by("finished_reason", "request_success", "Ended requests.", self._finishes)
        rounds = self._rounds_by_length
        by_depth = {
            str(position): sum(count for length, count in rounds.items() if length > position + 1)
            for position in range(self._deepest)
        }
        yield self._by("position", "spec_decode_num_accepted_tokens_per_pos", "By depth.", by_depth)

    def _count_start(self, output: OutputProcessor, seconds: float) -> None:
        prompt_tokens = len(output.request.prompt_ids)
        self.totals["prompt_tokens"] += prompt_tokens
        self.totals["prefix_cache_queries"] += prompt_tokens
        self.totals["prefix_cache_hits"] += output.latest.cached_tokens
        self._prompts.observe(prompt_tokens)
        self._first_token.observe(seconds)

    def _count_delta(self, delta: Delta, kept_tokens: int) -> None:
        self.deltas += 1
        self.totals["generation_tokens"] += kept_tokens
        if delta.from_round and delta.budget:
            self.totals["spec_decode_num_drafts"] += 1
            self.totals["spec_decode_num_draft_tokens"] += delta.budget
            self.totals["spec_decode_num_accepted_tokens"] += len(delta.token_ids) - 1
            self._rounds_by_length[len(delta.token_ids)] += 1

    def _count_finish(self, output: OutputProcessor, seconds: float) -> None:
        self._finishes[str(output.finish_reason)] += 1
        self.totals["num_preemptions"] += output.latest.preemptions
        self._outputs.observe(len(output.token_ids))
        self._latency.observe(seconds)

    def _histogram(self, name: str, meaning: str, buckets: list = _SECONDS) -> Histogram:
        family = Histogram(
            f"vllm:{name}", meaning, ["model_name"], registry=self.registry, buckets=buckets
        )
        return family.labels(self._model_name)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        gauge.add_metric([self._model_name], value)
        return gauge

    def _by(self, label: str, name: str, meaning: str, counts: dict[str, int]) -> Metric:
        counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=["model_name", label])
        for value, count in counts.items():
            counter.add_metric([self._model_name, value], count)
        return counter

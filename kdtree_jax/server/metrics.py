"""Prometheus metrics. They have vLLM's names, so that its dashboards and benchmark read them."""

import asyncio
import collections
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.client.submission import Observer
from kdtree_jax.engine.delta import Delta
from kdtree_jax.server.request_log import Record
from pallas_kernels.attention.geometry import PAGE_SIZE

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Output tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "num_preemptions": "Times that a request gave up its slot.",
    "spec_decode_num_drafts": "Trees that were verified.",
    "spec_decode_num_draft_tokens": "Nodes that were verified in them, besides their roots.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were emitted.",
}
# production-stack's router reads these under the names that vLLM once gave them.
_OLDER_NAMES = {
    "gpu_prefix_cache_queries": "prefix_cache_queries",
    "gpu_prefix_cache_hits": "prefix_cache_hits",
}


class Metrics:
    """Only the event loop writes them. What changes with every step is kept in plain integers."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._totals = dict.fromkeys(_COUNTERS, 0)  # but for what follows from the next
        # How many deltas had each count of kept tokens, of all tokens, and of drafts (None without
        # a tree). A fast model sends tens of thousands a second, so each costs only one addition.
        self._deltas = collections.defaultdict[tuple[int, int, int | None], int](int)
        self._client = client
        self._model_name = model_name
        self._finishes = dict.fromkeys(["stop", "length", "abort"], 0)
        self._deepest = client.config.buckets.shapes[-1].longest_path - 1

        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival.")
        self._pause = self._histogram("inter_token_latency_seconds", "Between two chunks.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._queue = self._histogram("request_queue_time_seconds", "Until prefill begins.")
        self._prefill = self._histogram("request_prefill_time_seconds", "Then to the first token.")
        self._decode = self._histogram("request_decode_time_seconds", "Then to the last token.")
        self._inference = self._histogram("request_inference_time_seconds", "Prefill and decode.")
        self._token = self._histogram("request_time_per_output_token_seconds", "After the first.")
        self._prompts = self._histogram("request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._outputs = self._histogram("request_generation_tokens", "Output lengths.", _TOKENS)
        self._replies = Counter(
            "http_requests", "POST requests.", ["handler", "status"], registry=self.registry
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    @property
    def deltas(self) -> int:
        return sum(self._deltas.values())

    @property
    def totals(self) -> dict[str, int]:
        totals = dict(self._totals)
        for (kept, tokens, drafts), count in list(self._deltas.items()):
            totals["generation_tokens"] += kept * count
            if drafts is not None:
                totals["spec_decode_num_drafts"] += count
                totals["spec_decode_num_draft_tokens"] += drafts * count
                totals["spec_decode_num_accepted_tokens"] += (tokens - 1) * count
        return totals

    def observer(self, record: Record) -> Observer:
        """Counts the outputs of a request that is about to be submitted, and notes its times."""
        submitted = time.monotonic()
        clock = asyncio.get_running_loop().time  # it stands still while a chunk's deltas are read
        last_chunk: dict[OutputProcessor, float] = {}  # of those that have started
        first_token: dict[OutputProcessor, float] = {}
        deltas = self._deltas

        def observe(output: OutputProcessor, delta: Delta, kept_tokens: int) -> None:
            drafts = delta.drafts if delta.from_round and delta.budget else None
            deltas[kept_tokens, len(delta.token_ids), drafts] += 1
            now = clock()
            if (now == last_chunk.get(output) and not output.finish_reason) or not output.started:
                return
            if output.finish_reason == "abort":  # it may have no token, and its times say nothing
                return
            if output not in last_chunk:
                first_token[output] = time.monotonic()
                self._count_start(output, record, submitted, first_token[output])
            elif (pause := now - last_chunk[output]) > 0:
                self._pause.observe(pause)
            last_chunk[output] = now
            if output.finish_reason is not None:
                self._count_finish(output, record, first_token[output])

        return observe

    def count_aborts(self, outputs: list[OutputProcessor]) -> None:
        cut_short = None, "error", "abort"
        self._finishes["abort"] += sum(each.finish_reason in cut_short for each in outputs)

    def count_reply(self, path: str, status: int) -> None:
        self._replies.labels(path, status).inc()

    def collect(self) -> Iterator[Metric]:
        """Prometheus's library calls this for each scrape."""
        status = self._client.status()
        in_use = status.cache_usage
        yield self._gauge("num_requests_running", "That have a slot.", status.running)
        yield self._gauge("num_requests_waiting", "That wait for one.", status.waiting)
        yield self._gauge("kv_cache_usage_perc", "The share of pages in use, up to 1.", in_use)
        yield self._gauge("gpu_cache_usage_perc", "An older name of kv_cache_usage_perc.", in_use)
        totals = self.totals
        hit_rate = totals["prefix_cache_hits"] / (totals["prefix_cache_queries"] or 1)
        yield self._gauge("gpu_prefix_cache_hit_rate", "Since the start.", hit_rate)
        yield self._cache_config()
        yield from self._offloading()
        for name, meaning in _COUNTERS.items():
            yield self._counter(name, meaning, totals[name])
        for older, name in _OLDER_NAMES.items():
            yield self._counter(older, f"An older name of {name}.", totals[name])
        yield self._by("finished_reason", "request_success", "Ended requests.", self._finishes)
        rounds = collections.Counter[int]()  # by the tokens that the tree emitted
        for (_, tokens, drafts), count in self._deltas.items():
            rounds[tokens] += 0 if drafts is None else count
        by_depth = {
            str(position): sum(count for length, count in rounds.items() if length > position + 1)
            for position in range(self._deepest)
        }
        yield self._by("position", "spec_decode_num_accepted_tokens_per_pos", "By depth.", by_depth)

    def _offloading(self) -> Iterator[Metric]:
        if (offloader := self._client.engine.loop.offloader) is None:
            return
        usage = offloader.pages.usage
        yield self._gauge("cpu_cache_usage_perc", "The share of kv_offloading_size in use.", usage)
        hits = offloader.loaded_tokens
        yield self._counter("external_prefix_cache_hits", "Tokens back from host memory.", hits)
        copied = {"GPU_to_CPU": offloader.saved_bytes, "CPU_to_GPU": offloader.fetched_bytes}
        yield self._by("transfer_type", "kv_offload_total_bytes", "Copied on this host.", copied)

    def _cache_config(self) -> Metric:
        """llm-d sizes its picture of the prefix cache by these labels."""
        config = self._client.config
        labels = {
            "model_name": self._model_name,
            "block_size": str(PAGE_SIZE),
            "cache_dtype": config.blueprint.target.runtime.kv_cache_dtype,
            "num_gpu_blocks": str(config.plan.pages),
            "enable_prefix_caching": str(config.prefix_caching),
        }
        if (offloading := config.plan.offloading) is not None:
            labels["num_cpu_blocks"] = str(offloading.tokens // PAGE_SIZE)
        info = GaugeMetricFamily("vllm:cache_config_info", "Always 1.", labels=list(labels))
        info.add_metric(list(labels.values()), 1)
        return info

    def _count_start(
        self, output: OutputProcessor, record: Record, submitted: float, now: float
    ) -> None:
        prompt_tokens = len(output.request.prompt_ids)
        self._totals["prompt_tokens"] += prompt_tokens
        self._totals["prefix_cache_queries"] += prompt_tokens
        self._totals["prefix_cache_hits"] += output.latest.cached_tokens
        self._prompts.observe(prompt_tokens)
        scheduled = output.latest.scheduled_at or now
        self._first_token.observe(now - record.arrival)
        self._queue.observe(scheduled - submitted)
        self._prefill.observe(now - scheduled)
        record.facts.setdefault("queue", scheduled - submitted)
        record.facts.setdefault("first_token", now - record.arrival)

    def _count_finish(self, output: OutputProcessor, record: Record, first_token: float) -> None:
        now = time.monotonic()
        self._finishes[str(output.finish_reason)] += 1
        self._totals["num_preemptions"] += output.latest.preemptions
        self._outputs.observe(len(output.token_ids))
        self._latency.observe(now - record.arrival)
        self._decode.observe(now - first_token)
        self._inference.observe(now - (output.latest.scheduled_at or first_token))
        if (later_tokens := len(output.token_ids) - 1) > 0:
            self._token.observe((now - first_token) / later_tokens)

    def _histogram(self, name: str, meaning: str, buckets: list = _SECONDS) -> Histogram:
        family = Histogram(
            f"vllm:{name}", meaning, ["model_name"], registry=self.registry, buckets=buckets
        )
        return family.labels(self._model_name)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        gauge.add_metric([self._model_name], value)
        return gauge

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        counter.add_metric([self._model_name], value)
        return counter

    def _by(self, label: str, name: str, meaning: str, counts: dict[str, int]) -> Metric:
        counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=["model_name", label])
        for value, count in counts.items():
            counter.add_metric([self._model_name, value], count)
        return counter

"""The same greedy requests as HTTP streams and as one `LLM.generate`, in turns on one engine."""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

from kdtree_jax.benchmarks.server.harness import Send, serving
from kdtree_jax.cli.command import note
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import require_int
from kdtree_jax.runner.buckets import Batch, Mode

_OPENINGS = "def read_{}(path):\n", "class Table{}:\n", "import os\n\nLIMIT = {}\n", "# Step {}: "


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    streams = args.streams
    repeats = require_int("--repeats", args.repeats, 1)
    client, prompts, params = set_up(args)
    with serving(client) as (_, send):
        turns = [
            (_in_process(client, prompts, params), over_http(send, prompts, params, streams))
            for _ in range(1 + repeats)
        ][1:]
    client.close()
    baseline = statistics.median(llm for llm, _ in turns)
    for way, rates in zip(("LLM", "HTTP"), zip(*turns, strict=True), strict=True):
        yield {
            "way": way,
            "streams": streams,
            "requests": len(prompts),
            "tokens/s": round(statistics.median(rates)),
            "slowest": round(min(rates)),
            "fastest": round(max(rates)),
            "% of LLM": 100 * statistics.median(rates) / baseline,
        }


def set_up(args: argparse.Namespace) -> tuple[EngineClient, list[str], SamplingParams]:
    streams = require_int("--streams", args.streams, 1)
    count = streams * require_int("--waves", args.waves, 1)
    params = SamplingParams(max_tokens=args.max_tokens or 512, ignore_eos=True)
    prompts = [_OPENINGS[index % len(_OPENINGS)].format(index) for index in range(count)]
    config = make_config(argparse.Namespace(**vars(args) | {"max_num_seqs": streams}))
    client = EngineClient(config)
    batches = [Batch(size, Mode.GREEDY) for size in config.buckets.batch_sizes]
    client.engine.run_when_idle("prepare", lambda loop: loop.runner.prepare(batches))
    note(f"compiled in {client.compile_seconds:.0f} s")
    return client, prompts, params


def _in_process(client: EngineClient, prompts: list[str], params: SamplingParams) -> float:
    """What `LLM.generate` does, from text to text."""
    start = time.perf_counter()
    requests = [client.config.inputs.request(prompt, params) for prompt in prompts]
    tokens = sum(len(completion.token_ids) for completion in client.complete(requests))
    return tokens / (time.perf_counter() - start)


def over_http(send: Send, prompts: list[str], params: SamplingParams, streams: int) -> float:
    settings = {
        "max_tokens": params.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    requests = [{"path": "/v1/completions", "body": {"prompt": p, **settings}} for p in prompts]
    seconds, results = send(requests, streams)
    if failed := [result["status"] for result in results if result["status"] != 200]:
        raise ConnectionError(f"{len(failed)} requests failed, the first with {failed[0]}")
    return sum(result["tokens"] for result in results) / seconds

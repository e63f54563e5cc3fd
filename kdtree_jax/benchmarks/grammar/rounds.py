"""Wall time for a round, with and without a schema, through the engine."""

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.grammar.records import record_schema
from kdtree_jax.cli.command import note
from kdtree_jax.client.call import Call
from kdtree_jax.client.client import EngineClient
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.text.grammar.grammar import ANYTHING

# More items than fit in any output, so that a model with random weights cannot end early. It stays
# in the first string that it can, under one mask. With enums the mask changes at every token, and
# with maxLength it is also slow to compute.
_SCHEMAS = {
    name: {"type": "array", "items": item, "minItems": 1000}
    for name, item in {
        "strings": record_schema(),
        "enums": {"enum": ["north", "east", "south", "west"]},
        "maxLength": record_schema(maxLength=24),
    }.items()
}
_PROMPT_IDS = list(range(48))  # on rank 0's slice of the embedding


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    size = require_int("--batch-size", args.batch_size, 1, args.max_num_seqs)
    repeats = require_int("--repeats", args.repeats, 1)
    params = SamplingParams(
        max_tokens=require_int("--max-tokens", args.max_tokens, 16),
        temperature=args.temperature,
        top_p=0.95,
        seed=0,
    )
    with_each = {"none": replace(params, ignore_eos=True)}
    with_each |= {name: replace(params, json_schema=schema) for name, schema in _SCHEMAS.items()}
    client = _load(args)
    inputs = client.config.inputs
    requests = {name: inputs.request(_PROMPT_IDS, each) for name, each in with_each.items()}
    # As in a chat with tools, before any call.
    requests["free text"] = requests["none"]._replace(grammar=ANYTHING)
    bucket = client.config.buckets.batch_for(size)
    mode = client.config.buckets.mode_for([params])
    batches = [Batch(bucket, mode)]
    client.engine.run_when_idle("prepare", lambda loop: loop.runner.prepare(batches))
    note(f"compiled in {client.compile_seconds:.0f} s")

    # They take turns, so that a busy spell slows all of them.
    turns = [[_ms_a_round(client, [r] * size) for r in requests.values()] for _ in range(repeats)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for name, ms in zip(requests, medians, strict=True):
        yield {
            "schema": name,
            "batch": size,
            "ms a round": ms,
            "% more": 100 * (ms / medians[0] - 1),
        }
    client.close()


def _load(args: argparse.Namespace) -> EngineClient:
    if args.tokenizer is None and args.model.startswith("preset:"):
        raise UserError("a preset has no vocabulary; name a folder with --tokenizer")
    config, weights = kimi_share.load(args, args.tokenizer)
    # The prompts are short, and each size of prefill pass is a large program. The shortest
    # has no room for rounds to ride along.
    buckets = replace(config.buckets, prefill_tiles=config.buckets.prefill_tiles[:1], riders=None)
    return EngineClient(replace(config, buckets=buckets), weights=weights)


def _ms_a_round(client: EngineClient, requests: list[Request]) -> float:
    """Between deltas of the last request, from its first rounds until any request ends."""
    arrivals = SimpleQueue[tuple[float, list[Delta] | BaseException]]()
    call = Call(client.engine, lambda deltas: arrivals.put((time.perf_counter(), deltas)))
    call.submit(requests)
    steps: list[tuple[float, int]] = []
    while True:
        now, deltas = arrivals.get()
        if isinstance(deltas, BaseException):
            raise deltas
        if ended := [delta for delta in deltas if delta.finish_reason]:
            break
        rounds = sum(d.from_round for d in deltas if d.request == len(requests) - 1)
        if rounds:
            steps.append((now, rounds))
    call.close()
    client.engine.run_when_idle("drain", lambda _: None)
    if ended[0].error is not None:
        raise ended[0].error
    if len(steps) < 2:
        raise UserError("the output ended too soon to be timed; raise --max-tokens")
    return 1e3 * (steps[-1][0] - steps[0][0]) / sum(rounds for _, rounds in steps[1:])

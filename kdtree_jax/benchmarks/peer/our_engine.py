"""This project's engine, behind the lines that `engine_process.py` describes."""

import argparse
import json
import sys
import threading
import time
from queue import SimpleQueue
from typing import Any

from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.common.stand_ins import count_experts
from kdtree_jax.benchmarks.peer.cases import GREEDY, SAMPLED
from kdtree_jax.benchmarks.peer.engine_process import Setup
from kdtree_jax.cli import command, model_flags
from kdtree_jax.client.call import Call
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.submission import Delivery
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.weights import Weights
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.version import __version__


def main() -> None:
    config, weights = _load(Setup(**json.loads(sys.argv[1])))
    client = EngineClient(config, weights=weights)
    buckets = config.buckets
    modes = [buckets.mode_for([_params(1, settings)]) for settings in (GREEDY, SAMPLED)]
    batches = [Batch(size, mode) for size in buckets.batch_sizes for mode in modes]
    client.engine.run_when_idle("prepare", lambda loop: loop.runner.prepare(batches))
    events = SimpleQueue[tuple[str, float, Any]]()
    call = Call(client.engine, lambda deltas: events.put(("deltas", time.monotonic(), deltas)))
    threading.Thread(target=_read_input, args=[events], daemon=True).start()
    _say(ready=f"kdtree-jax {__version__}")
    while True:
        match events.get():
            case "deltas", at, delivery:
                _say(at=at, steps=_steps(delivery))
            case "input", at, {"requests": requests}:
                inputs = config.inputs
                call.submit([inputs.request(ids, _params(*rest)) for ids, *rest in requests])
                _say(started=at)
            case "input", _, {"experts_of": tokens}:
                _say(experts=count_experts(weights, tokens))
            case _:
                return


def _load(setup: Setup) -> tuple[EngineConfig, Weights]:
    parser = argparse.ArgumentParser()
    model_flags.add_model_flags(parser)
    kimi_share.add_flags(parser)
    parser.set_defaults(
        model=setup.target,
        draft_model=setup.drafter,
        tree_budget=setup.budget,
        max_cache_tokens=setup.pool_tokens,
        max_model_len=setup.max_model_len,
        max_num_seqs=setup.max_num_seqs,
        tensor_parallel_size=1,
        mock_devices=1,
        expert_sets=2,
    )
    return kimi_share.load(parser.parse_args([]))


def _params(tokens: int, settings: dict[str, Any]) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)


def _steps(delivery: Delivery) -> list[tuple[int, list[int], bool]]:
    if isinstance(delivery, BaseException):
        raise delivery
    for delta in delivery:
        if delta.error is not None:
            raise delta.error
    with_tokens = (delta for delta in delivery if delta.token_ids)
    return [(d.request, list(d.token_ids), bool(d.finish_reason)) for d in with_tokens]


def _read_input(events: SimpleQueue[tuple[str, float, Any]]) -> None:
    for message in map(json.loads, sys.stdin):
        events.put(("input", time.monotonic(), message))
    events.put(("end", time.monotonic(), None))


def _say(**message: Any) -> None:
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    command.run(main)

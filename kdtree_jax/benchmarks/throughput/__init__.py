"""Tokens a second in static batches: plain, the chain, fixed trees and auto, and the host's gap."""

import argparse
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import jax

from kdtree_jax.benchmarks.common import direct
from kdtree_jax.benchmarks.decode import TREE_BUDGET, acceptance, held_out_prompts
from kdtree_jax.benchmarks.throughput import workers
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.cli.prompts import token_ids as integers
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.prefill import PREFILL_CHUNK
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.loading.dummy import with_random_weights
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.training.corpus import DEFAULT_SOURCES

_SAMPLED = {"temperature": 1.0, "top_p": 0.95}  # as Moonshot recommends
_WARM_UP_TOKENS = 4


class Case(NamedTuple):
    mode: str
    drafter: str  # "none", "real", or "useless" for random weights
    shapes: tuple[TreeShape, ...]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", default=DEFAULT_SOURCES, help="as for training")
    add("--batch-sizes", type=integers, default=[1, 8, 32, 64], metavar="1,8,32,64")
    add("--sampled-batch-size", type=int, default=32, help="for temperature 1; 0 skips it")
    add("--num-prompts", type=int, default=8, help="at least; a wider batch runs once")
    add("--max-tokens", type=int, default=128)
    add("--repeats", type=int, default=3, help="the run of median speed counts")
    add("--processes", action="store_true", help="compile in many, each with a copy of the model")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if args.processes:
        # Before JAX starts, and for the workers to inherit.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir or ""
    if args.tree_budget != "auto":
        raise UserError("this benchmark chooses its own budgets; drop --tree-budget")
    require_int("--max-tokens", args.max_tokens, 2)
    require_int("--repeats", args.repeats, 1)
    groups = [
        (batch, False, _greedy_cases(_config(args, require_int("each of --batch-sizes", batch, 1))))
        for batch in args.batch_sizes
    ]
    if batch := require_int("--sampled-batch-size", args.sampled_batch_size, 0):
        config = _config(args, batch)
        groups.append((batch, True, [_chain(config), _tree(_fit(config, TREE_BUDGET))]))
    most = max([require_int("--num-prompts", args.num_prompts, 1), *(g[0] for g in groups)])
    prompts = held_out_prompts(args.data, most)
    jobs = [partial(_prepare, args, prompts, *group) for group in groups]

    rows = workers.in_processes(jobs) if args.processes else (r for job in jobs for r in job())
    fixed: list[dict[str, Any]] = []
    for row in rows:
        share = None
        if row["mode"] == "auto":
            rivals = (r for r in fixed if r["drafter"] in ("none", row["drafter"]))
            best = max(r["tokens/s"] for r in rivals if r["batch"] == row["batch"])
            share = 100 * row["tokens/s"] / best
        elif row["mode"] != "chain":
            fixed.append(row)
        yield row | {"% of best fixed": share}


def _config(args: argparse.Namespace, batch: int) -> EngineConfig:
    context = args.max_model_len or PREFILL_CHUNK + args.max_tokens
    if context <= args.max_tokens:
        raise UserError(f"--max-tokens must be below --max-model-len ({context})")
    sizes = {"max_num_seqs": batch, "max_model_len": context, "enable_prefix_caching": False}
    return make_config(argparse.Namespace(**vars(args) | sizes))


def _greedy_cases(config: EngineConfig) -> list[Case]:
    """Larger trees cannot help a useless drafter."""
    shapes = config.buckets.shapes_for(config.buckets.max_num_seqs)
    auto = [*map(_tree, shapes[1:]), Case("auto", "real", shapes)]
    if config.blueprint.draft_source is not None:
        auto += [case._replace(drafter="useless") for case in (auto[0], auto[-1])]
    return [Case("plain", "none", shapes[:1]), _chain(config), *auto]


def _fit(config: EngineConfig, budget: int, topk: int | None = None) -> TreeShape:
    blueprint = config.blueprint
    return TreeShape.fit(budget, topk, blueprint.drafter, blueprint.target.config.vocab_size)


def _chain(config: EngineConfig) -> Case:
    assert config.blueprint.drafter is not None
    return Case("chain", "real", (_fit(config, config.blueprint.drafter.depth, topk=1),))


def _tree(shape: TreeShape) -> Case:
    return Case(f"tree {shape.budget}", "real", (shape,))


def _prepare(
    args: argparse.Namespace, prompts: list[str], batch: int, sampled: bool, cases: list[Case]
) -> Iterator[dict[str, Any]]:
    """Compiles now. The rows are measured as they are taken."""
    config = _config(args, batch)
    real = config.blueprint.load()
    weights = {"real": real, "none": real.without_drafter()}
    if any(case.drafter == "useless" for case in cases):
        weights["useless"] = replace(real, drafter=with_random_weights(real.drafter, real.mesh))
    clients = []
    for case in cases:
        buckets = replace(config.buckets, shapes=case.shapes)
        clients.append(
            EngineClient(replace(config, buckets=buckets), weights=weights[case.drafter])
        )

    room = min(PREFILL_CHUNK, config.plan.max_model_len - args.max_tokens)
    params = SamplingParams(max_tokens=args.max_tokens, ignore_eos=True)
    settings: Any = _SAMPLED if sampled else {}
    encode = config.inputs.require_tokenizer().encode
    count = max(args.num_prompts // batch, 1) * batch
    requests = [
        config.inputs.request(encode(prompt)[-room:], replace(params, **settings, seed=seed))
        for seed, prompt in enumerate(prompts[:count])
    ]
    brief = replace(params, **settings, max_tokens=_WARM_UP_TOKENS)
    for client in clients:
        _complete(client, [request._replace(params=brief) for request in requests[:batch]])
    return _median_runs(args.repeats, list(batched(requests, batch)), cases, clients)


def _complete(client: EngineClient, requests: Sequence[Request]) -> list[Completion]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the acceptance length is stuck")
        return list(client.complete(requests))


def _median_runs(
    repeats: int, batches: list[tuple[Request, ...]], cases: list[Case], clients: list[EngineClient]
) -> Iterator[dict[str, Any]]:
    """The cases take turns, so that a change in the machine's speed hits them all."""
    # Loading any program drops the others' CUDA graphs, and `auto` must have timed its budgets.
    for client in clients:
        _complete(client, batches[-1])
    turns = [list(map(partial(_measure, batches), cases, clients)) for _ in range(repeats)]
    for rows in zip(*turns, strict=True):
        yield sorted(rows, key=lambda row: row["tokens/s"])[repeats // 2]


def _measure(
    batches: list[tuple[Request, ...]], case: Case, client: EngineClient
) -> dict[str, Any]:
    start = time.perf_counter()
    results = [_complete(client, requests) for requests in batches]
    wall = time.perf_counter() - start
    completions = [completion for result in results for completion in result]
    # The request that took the most rounds was charged them all.
    longest = [max(result, key=lambda completion: completion.stats.rounds) for result in results]
    seconds = [(len(each.token_ids) - 1) / (each.stats.generation_tps or 1) for each in longest]
    rounds = [each.stats.rounds for each in longest]
    tokens = sum(len(completion.token_ids) for completion in completions)
    gap = dispatch_ms = None
    if case.mode != "auto":
        rerun = partial(_without_reads, batches[-1], case.shapes[0], rounds[-1])
        unread, dispatch_ms = client.engine.run_when_idle("rerun", rerun)
        gap = 100 * (1 - unread / seconds[-1])
    return {
        "batch": len(batches[0]),
        "temperature": batches[0][0].params.temperature,
        "mode": case.mode,
        "drafter": case.drafter,
        "tokens/s": (tokens - len(completions)) / sum(seconds),
        "with prefill": tokens / wall,
        "acceptance": acceptance(completions),
        "round ms": 1e3 * sum(seconds) / sum(rounds),
        "dispatch ms": dispatch_ms,
        "host gap %": gap,
    }


def _without_reads(
    requests: Sequence[Request], shape: TreeShape, rounds: int, loop: EngineLoop
) -> tuple[float, float]:
    """The seconds that the same rounds take when all are queued at once, and the ms of the
    quickest dispatch. If that is as long as its rounds, dispatch is the limit and hides the gap."""
    runner = loop.runner
    loop.scheduler.pool.evict_unused()  # this writes to pages behind the scheduler's back
    batch = Batch(len(requests), runner.buckets.mode_for([requests[0].params]))
    step = runner.decode_step(batch, shape)
    rows = direct.seated(runner, requests)
    direct.prefill(runner, rows, batch.mode)
    jax.block_until_ready(runner.state)
    dispatches = []
    start = time.perf_counter()
    for _ in range(0, rounds, step.rounds):
        before = time.perf_counter()
        runner.decode(rows, step)
        dispatches.append(time.perf_counter() - before)
    runner.state.slots.status.block_until_ready()
    return time.perf_counter() - start, 1e3 * min(dispatches)

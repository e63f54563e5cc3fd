"""A drafter's tokens a round on your own prompts, by budget and temperature."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdtree_jax.benchmarks.decode import LOOPING, acceptance, repeated_share
from kdtree_jax.cli import prompts
from kdtree_jax.cli.chats import read_questions
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, require_int
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.tree_build.frontier import MAX_BUDGET

CHAIN = "chain"


def budget(text: str) -> int | str:
    """argparse names this function in its error."""
    return text if text == CHAIN else int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    # A cached prompt would make every row after the first look faster.
    parser.set_defaults(enable_prefix_caching=False)
    add = parser.add_argument
    add("--prompts-file", type=Path, required=True, metavar="FILE", help="answers are left out")
    add("--budgets", type=budget, nargs="+", default=[CHAIN, 7, 15], help="numbers, or chain")
    add("--temperatures", type=float, nargs="+", default=[0.0, 1.0], help="they replace an entry's")
    add("--max-tokens", type=int, default=256, help="for entries that set none")
    add("--seed", type=int, default=0, help="for entries that set none")
    prompts.add_template_flags(parser)


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Tokens a second are over the whole file, with prefill and without compilation."""
    if args.tree_budget != "auto":
        raise UserError("this benchmark tries several budgets; give them as --budgets")
    config = make_config(args)
    configs = {each: _config_for(each, args, config) for each in args.budgets}
    requests = _requests(args, min(configs.values(), key=lambda each: each.plan.max_model_len))
    weights = config.blueprint.load()
    for name, config in configs.items():
        client = EngineClient(config, weights=weights.without_drafter() if name == 0 else weights)
        try:
            for temperature, each in requests.items():
                yield {"budget": name, "temperature": temperature} | _measure(client, each)
        finally:
            client.close()  # its cache may fill the device


def _config_for(budget: int | str, args: argparse.Namespace, config: EngineConfig) -> EngineConfig:
    assert config.blueprint.drafter is not None
    if budget == CHAIN:
        changes = {"tree_budget": config.blueprint.drafter.depth, "draft_topk": 1}
    else:
        changes = {"tree_budget": require_int("each of --budgets", budget, 0, MAX_BUDGET)}
    # The plan for plain rounds has no drafter in it, and one stays loaded.
    sizes = {"max_cache_tokens": config.plan.pages * PAGE_SIZE} if budget == 0 else {}
    shards = {"tensor_parallel_size": config.blueprint.target.runtime.shards}
    return make_config(argparse.Namespace(**vars(args) | changes | sizes | shards))


def _requests(args: argparse.Namespace, config: EngineConfig) -> dict[float, list[Request]]:
    defaults = SamplingParams(max_tokens=require_int("--max-tokens", args.max_tokens, 2))
    entries = [each.entry for each in read_questions(args.prompts_file, defaults, args.seed)]
    requests = [entry.request(args, config) for entry in entries]
    return {
        temperature: [
            each._replace(params=replace(each.params, temperature=temperature)) for each in requests
        ]
        for temperature in args.temperatures
    }


def _measure(client: EngineClient, requests: list[Request]) -> dict[str, Any]:
    start = time.perf_counter() - client.compile_seconds
    completions = client.gather(requests, "entry")
    seconds = time.perf_counter() - client.compile_seconds - start
    outputs = [completion.token_ids for completion in completions]
    calm = [each for each in completions if repeated_share([each.token_ids]) <= LOOPING]
    return {
        "tokens a round": acceptance(completions),
        "tokens/s": sum(map(len, outputs)) / seconds,
        "tokens": sum(map(len, outputs)),
        "repeated 8-grams": repeated_share(outputs),
        "outputs that loop": len(completions) - len(calm),
        "tokens a round without those": acceptance(calm),
    }

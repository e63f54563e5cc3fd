"""A public chat model, plain and with a drafter, beside transformers on the same device."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from kdtree_jax.benchmarks.common.transformers_baseline import TransformersModel
from kdtree_jax.benchmarks.pretrained.prompts import PROMPTS
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import require_int

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOOKUP_TOKENS = 10  # the value in transformers' own examples


class Output(NamedTuple):
    token_ids: list[int]
    rounds: int = 0  # transformers does not report them
    compile_seconds: float = 0.0


Contender = Callable[[Request], Output]


def add_flags(parser: argparse.ArgumentParser) -> None:
    # Each prompt is repeated, and transformers has no prefix cache.
    parser.set_defaults(model=MODEL, max_num_seqs=1, enable_prefix_caching=False)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3, help="each prompt's best time counts")
    parser.add_argument(
        "--fixed-budgets", type=int, nargs="+", default=[], help="to time besides --tree-budget"
    )


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Speeds are new tokens over the time of whole requests: with prefill, less compilation."""
    params = SamplingParams(max_tokens=require_int("--max-tokens", args.max_tokens, 2))
    repeats = require_int("--repeats", args.repeats, 1)
    config = make_config(args)
    requests = {
        kind: [
            config.inputs.chat_request([{"role": "user", "content": p}], params, False)
            for p in prompts
        ]
        for kind, prompts in PROMPTS.items()
    }
    table = []
    for kind, of_kind in requests.items():
        # New engines, since `auto` would carry over what it learnt from the other kind.
        contenders = _contenders(args, config.blueprint.target.runtime.dtype)
        results = [_race(contenders, request, repeats) for request in tqdm(of_kind, kind)]
        plain = [result["plain"][1].token_ids for result in results]
        for name in contenders:
            seconds, outputs = zip(*(result[name] for result in results), strict=True)
            ids = [output.token_ids for output in outputs]
            tokens = sum(map(len, ids))
            rounds = sum(output.rounds for output in outputs)
            table.append(
                {
                    "prompts": kind,
                    "decoder": name,
                    "tokens/s": tokens / sum(seconds),
                    "acceptance": (tokens - len(ids)) / rounds if rounds else None,
                    "equal to plain": f"{sum(map(list.__eq__, ids, plain))} of {len(ids)}",
                }
            )
        del contenders  # their weights and caches may fill the device
    return table


def _contenders(args: argparse.Namespace, dtype: str) -> dict[str, Contender]:
    model = TransformersModel(
        args.model, dtype, "cpu" if jax.default_backend() == "cpu" else "cuda"
    )

    def theirs(lookup: int | None, request: Request) -> Output:
        return Output(model.generate(request.prompt_ids, request.params.max_tokens, lookup))

    def ours(client: EngineClient, request: Request) -> Output:
        [completion] = client.complete([request])
        return Output(
            completion.token_ids, completion.stats.rounds, completion.stats.compile_seconds
        )

    contenders: dict[str, Contender] = {}
    for budget in dict.fromkeys([0, args.tree_budget, *args.fixed_budgets]):
        client = EngineClient(
            make_config(argparse.Namespace(**vars(args) | {"tree_budget": budget}))
        )
        contenders[f"budget {budget}" if budget else "plain"] = partial(ours, client)
    contenders["transformers"] = partial(theirs, None)
    contenders["transformers, prompt lookup"] = partial(theirs, _LOOKUP_TOKENS)
    return contenders


def _race(
    contenders: dict[str, Contender], request: Request, repeats: int
) -> dict[str, tuple[float, Output]]:
    """Each one's fastest run. They take turns, so that a busy spell slows all of them."""
    runs: dict[str, list[tuple[float, Output]]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            start = time.perf_counter()
            output = contender(request)
            runs[name].append((time.perf_counter() - start - output.compile_seconds, output))
    return {name: min(each) for name, each in runs.items()}

"""A simulation: `auto` and fixed budgets replay the demo's real drafts at Kimi K2.6's costs."""

import argparse
from collections.abc import Iterator
from itertools import chain
from typing import Any

from kdtree_jax.benchmarks.auto.drafts import record_drafts
from kdtree_jax.benchmarks.auto.replay import Requests, replay_auto, replay_fixed
from kdtree_jax.benchmarks.decode import held_out_prompts
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.training.corpus import DEFAULT_SOURCES

_FIXED_BUDGETS = 0, 1, 2, 3, 5, 7, 15
_PROMPT_TOKENS = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", default=DEFAULT_SOURCES, help="as for training")
    add("--num-prompts", type=int, default=8)
    add("--lengths", type=int, nargs="+", default=[128, 512], help="of each request's output")
    add("--temperatures", type=float, nargs="+", default=[0, 0.6, 1], help="each with top-p 0.95")
    add("--batch-sizes", type=int, nargs="+", default=[2, 8], help="of good and bad drafts, mixed")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    config = make_config(args)
    if config.blueprint.drafter is None:
        raise UserError("this benchmark needs a drafter; drop --tree-budget 0")
    longest = max(require_int("each of --lengths", length, 2) for length in args.lengths)
    texts = held_out_prompts(args.data, require_int("--num-prompts", args.num_prompts, 1))
    prompts = [config.inputs.require_tokenizer().encode(text)[-_PROMPT_TOKENS:] for text in texts]
    weights = config.blueprint.load()
    recorded = {
        temperature: record_drafts(weights, prompts, longest, temperature, max(_FIXED_BUDGETS))
        for temperature in args.temperatures
    }
    for length in args.lengths:
        cut = {t: [each[: length - 1] for each in drafts] for t, drafts in recorded.items()}
        for temperature, requests in cut.items():
            yield _row(f"{temperature:g}", length, requests, slots=1)
        # A cold request's drafts are good, and a hot one's bad.
        mixed = list(chain.from_iterable(zip(cut[min(cut)], cut[max(cut)], strict=True)))
        for slots in args.batch_sizes:
            yield _row("mixed", length, mixed, require_int("each of --batch-sizes", slots, 1))


def _row(temperature: str, length: int, requests: Requests, slots: int) -> dict[str, Any]:
    budget_alone = replay_auto(requests, slots, prices=False)
    auto = replay_auto(requests, slots)
    return {
        "temperature": temperature,
        "tokens": length,
        "batch": slots,
        "best fixed": max(replay_fixed(requests, budget, slots) for budget in _FIXED_BUDGETS),
        "budget alone": budget_alone,
        "auto": auto,
        "% from prices": 100 * (auto / budget_alone - 1),
    }

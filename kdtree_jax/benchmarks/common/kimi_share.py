"""The model that the GPU benchmarks run by default: Kimi K2.6 as rank 0 of 8, on dummy weights."""

import argparse
from dataclasses import replace
from typing import Any

from kdtree_jax.benchmarks.common.rank_zero import act_as_rank_zero, add_mock_flag
from kdtree_jax.benchmarks.common.shared_experts import add_expert_sets_flag, plan_and_load
from kdtree_jax.benchmarks.common.stand_ins import with_seeded_choices
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.weights import Weights
from kdtree_jax.loading.locate import load_tokenizer

CONTEXT = 262_144  # tokens


def add_flags(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    add_mock_flag(parser)
    add_expert_sets_flag(parser)
    parser.set_defaults(
        model="preset:kimi-k2.6",
        draft_model="preset:kimi-k2.6-dflash",
        load_format="dummy",
        mock_devices=8,
        **defaults,
    )


def load(args: argparse.Namespace, tokenizer: str | None = None) -> tuple[EngineConfig, Weights]:
    """`tokenizer` is a folder whose vocabulary the model borrows, since a preset has none."""
    borrowed = None if tokenizer is None else load_tokenizer(tokenizer)
    act_as_rank_zero(args)
    config, weights = plan_and_load(args)
    if borrowed is not None:
        config = replace(config, blueprint=replace(config.blueprint, tokenizer=borrowed))
    return config, with_seeded_choices(weights) if config.blueprint.dummy else weights

"""Dummy weights whose layers share their experts, which leaves an H100 room for Kimi's cache.

A set of experts is far larger than the L2 cache, so a layer reads as much memory as with its own.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kdtree_jax.cli import process
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.dummy import with_random_weights
from kdtree_jax.loading.transfer import filled
from kdtree_jax.sharding import make_mesh

_EXPERTS = re.compile(r"(?<=layers\.)\d+(?=\.mlp\.experts\.)")


def add_expert_sets_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "dummy layers share this many sets of experts; 0 gives each its own (default: 8)"
    parser.add_argument("--expert-sets", type=int, default=8, help=help_text)


def plan_and_load(
    args: argparse.Namespace, check: Callable[[], None] = lambda: None
) -> tuple[EngineConfig, Weights]:
    """Call this before anything touches a device. `check` may, and runs before loading."""
    sharing = require_int("--expert-sets", args.expert_sets, 0) and args.load_format == "dummy"
    if sharing:
        # XLA counts a shared array once for each use, and would recompute things to save memory.
        process.add_xla_flag("--xla_disable_hlo_passes=rematerialization")
    check()
    if not sharing:
        config = make_config(args)
        return config, config.blueprint.load()
    if args.max_model_len is None:
        raise UserError("--expert-sets needs --max-model-len, as the memory plan cannot size it")
    config = make_config(args, memory=replace(DeviceMemory.here(1), limit=2**50))
    blueprint = config.blueprint
    mesh = make_mesh(blueprint.target.runtime.shards)

    def shared(name: str) -> str:
        return _EXPERTS.sub(lambda layer: str(int(layer[0]) % args.expert_sets), name)

    models: Any = blueprint.target, blueprint.drafter
    declared = named_parameters(models)
    made = with_random_weights({shared(name): each for name, each in declared.items()}, mesh)
    target, drafter = filled(models, ((name, made[shared(name)][...]) for name in declared), mesh)
    return config, Weights(target, drafter, mesh, blueprint.stop_token_ids)

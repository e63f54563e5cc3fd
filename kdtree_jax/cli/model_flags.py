"""`Options` as flags."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax

from kdtree_jax.checks.collectives import require_all_reduce
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import DECLARATIONS, Options


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser.add_argument_group("model"), DECLARATIONS)


def add_option_flags(group: Any, names: Iterable[str]) -> None:
    """`group` is a parser, or one of its groups."""
    for name in names:
        kind, meaning, _ = DECLARATIONS[name]
        default = getattr(Options, name)
        values: dict[str, Any] = {"type": kind.parse, "choices": kind.choices}
        if kind.parse is bool:
            values = {"action": argparse.BooleanOptionalAction}
        if default is not None:
            shown = ("on" if default else "off") if kind.parse is bool else default
            meaning += f" (default: {shown})"
        group.add_argument(f"--{name.replace('_', '-')}", default=default, help=meaning, **values)


def read_options(args: argparse.Namespace) -> Options:
    return Options(**{name: getattr(args, name) for name in DECLARATIONS})


def make_config(
    args: argparse.Namespace, *, dry_run: bool = False, memory: DeviceMemory | None = None
) -> EngineConfig:
    """A dry run may plan for more devices than are here, or for `--device-memory`'s."""
    options = read_options(args)
    if dry_run and args.device_memory is not None:
        memory = DeviceMemory.named(args.device_memory)
        if options.dtype == "auto":
            options = replace(options, dtype="bfloat16")
    elif dry_run and (options.tensor_parallel_size or 0) > jax.device_count():
        if jax.default_backend() == "cpu":
            raise UserError("there is no GPU to plan for; name one, as in --device-memory h200")
        memory = DeviceMemory.here(jax.local_device_count())
    return EngineConfig.make(options, memory=memory)


def make_config_to_run(args: argparse.Namespace) -> EngineConfig:
    """Also tries the all-reduce, so that devices which cannot talk cost no download."""
    if jax.process_count() > 1:  # the plan is made with a collective here, which could hang too
        require_all_reduce(read_options(args).tensor_parallel_size or jax.device_count())
        return make_config(args)
    config = make_config(args)
    require_all_reduce(config.blueprint.target.runtime.shards)
    return config

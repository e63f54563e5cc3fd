"""Lets one GPU run its real shard of a larger job. Collectives are mocked and return garbage."""

import argparse

import jax

from kdtree_jax.cli import process
from kdtree_jax.errors import UserError, require_int


def add_mock_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "act as rank 0 of this many GPUs, with mocked collectives (default: %(default)s)"
    parser.add_argument("--mock-devices", type=int, default=1, help=help_text)


def act_as_rank_zero(args: argparse.Namespace) -> None:
    """Call this before anything touches a device."""
    if (devices := require_int("--mock-devices", args.mock_devices, 1)) > 1:
        if args.capture_collectives:  # XLA would crash
            raise UserError("mocked collectives cannot be captured; add --mock-devices 1")
        process.tune_alone()
        jax.config.update("jax_mock_gpu_topology", f"1x{devices}x1")

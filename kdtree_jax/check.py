"""Checks that this machine can serve a model, with no weights. Exits with 0 only if it can."""

import argparse
from collections.abc import Iterator

import jax

from kdtree_jax.checks.collectives import check_all_reduce
from kdtree_jax.checks.deadline import DEADLINE_SECONDS
from kdtree_jax.checks.disk import check_disk
from kdtree_jax.checks.finding import Finding
from kdtree_jax.checks.kernels import check_kernels
from kdtree_jax.checks.machine import check_machine
from kdtree_jax.checks.memory import check_memory
from kdtree_jax.checks.vision import check_vision
from kdtree_jax.cli import command, hosts, model_flags
from kdtree_jax.errors import MachineError, require_positive
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options


def make_parser() -> argparse.ArgumentParser:
    parser = command.Parser(prog="python -m kdtree_jax.check", description=__doc__)
    parser.add_argument(
        "--deadline",
        type=float,
        default=DEADLINE_SECONDS,
        metavar="SECONDS",
        help="after which an all-reduce or a kernel counts as hung (default: %(default)g)",
    )
    model_flags.add_model_flags(parser)
    hosts.add_host_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    options = model_flags.read_options(args)
    seconds = require_positive("--deadline", args.deadline)
    hosts.join(args)
    failed = _report(check_machine()) or _report(_check_model(options, seconds))
    if failed:
        raise MachineError(f"this machine cannot serve {options.model}; see {', '.join(failed)}")
    print(f"This machine can serve {options.model}.")


def _report(findings: Iterator[Finding]) -> list[str]:
    """Prints each finding as it comes, on every host. Returns the names of the failures."""
    failed = []
    for finding in findings:
        print(finding, flush=True)
        if finding.verdict == "FAIL":
            failed.append(finding.name)
    return failed


def _check_model(options: Options, seconds: float) -> Iterator[Finding]:
    blueprint = Blueprint.read(options, with_drafter=options.tree_budget != 0)
    runtime = blueprint.target.runtime
    detail = f"{options.model} in {runtime.dtype} on {runtime.shards} device(s)"
    here = min(runtime.shards, jax.device_count())
    if here < runtime.shards:
        fix = "check CUDA_VISIBLE_DEVICES, add hosts, or lower --tensor-parallel-size"
        yield Finding("FAIL", "model", f"{detail}, but JAX has {here}", fix)
    else:
        yield Finding("ok", "model", detail)
    yield from check_all_reduce(here, seconds)
    yield from check_memory(options, here)
    yield from check_disk(blueprint)
    # Last, since a kernel that crashes takes the device with it.
    yield from check_vision(blueprint, seconds)
    yield from check_kernels(blueprint, options, seconds)


if __name__ == "__main__":
    command.run(main)

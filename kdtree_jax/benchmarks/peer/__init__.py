"""This engine beside vLLM's, on one GPU's share of Kimi K2.6 as a model of its own. The weights
are dummies, and there is no communication."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kdtree_jax.benchmarks.peer import models
from kdtree_jax.benchmarks.peer.cases import CASES, Cases, Figure, pool_tokens
from kdtree_jax.benchmarks.peer.engine_process import EngineProcess, Setup
from kdtree_jax.cli.command import note
from kdtree_jax.errors import UserError, require_int

_BUDGETS = 0, 7
_WITH_A_DRAFTER = {"rounds"}  # in the others, a drafter that is never right would only cost time
_FIND_VLLM = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--vllm-python", default=sys.executable, help="the Python that has vLLM (default: this)")
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--layers", type=int, default=61, help="fewer give a quick trial (default: %(default)s)")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The engines take turns on the card, each in a new process. This one stays off it."""
    layers = require_int("--layers", args.layers, 2)
    if subprocess.run([args.vllm_python, "-c", _FIND_VLLM], check=False).returncode:
        raise UserError(f"{args.vllm_python} has no vLLM; name one that has with --vllm-python")
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = models.write(Path(folder), layers)
        for budget in _BUDGETS:
            if cases := [name for name in args.cases if not budget or name in _WITH_A_DRAFTER]:
                setup = Setup(str(target), str(drafter), budget, pool_tokens(cases))
                theirs = _measure(vllm_command(args.vllm_python), setup, cases)
                ours = _measure(our_command(), setup, cases)
                yield from map(compared, theirs, ours)


def our_command() -> list[str]:
    return [sys.executable, "-m", f"{__name__}.our_engine"]


def vllm_command(python: str) -> list[str]:
    # -P keeps the script's neighbours from hiding modules of the same names.
    return [python, "-P", str(Path(__file__).with_name("vllm_engine.py"))]


def compared(theirs: Figure, ours: Figure) -> dict[str, Any]:
    return {
        "vLLM, ms": theirs.ms,
        "ours, ms": ours.ms,
        "ratio": theirs.ms / ours.ms,
        "its experts": theirs.experts,
        "our experts": ours.experts,
        "work": ours.work,
    }


def _measure(command: list[str], setup: Setup, names: list[str]) -> list[Figure]:
    with EngineProcess(command, setup) as engine:
        note(f"timing {engine.wait_until_ready()} at budget {setup.budget}")
        cases = Cases(engine, setup.budget)
        return [figure for name in names for figure in getattr(cases, name)()]

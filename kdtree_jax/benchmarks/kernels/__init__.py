"""Each kernel's device time in microseconds, beside its baselines and the card's floor."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from kdtree_jax.benchmarks.common.timing import Ceilings, busy, profile, repeating, require_gpu
from kdtree_jax.benchmarks.kernels import attention, experts, trees
from kdtree_jax.benchmarks.kernels.case import Case
from kdtree_jax.cli.command import note
from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS

CASES = {
    "attention": attention.paged_cases,
    "expanded": attention.expanded_cases,
    "experts": experts.cases,
    "trees": trees.cases,
}
_CALLS = 24
_TOLERANCE = 2e-2  # between two bfloat16 results, each within 1e-2 of the truth
_COLUMNS = "ours", "on mma", "XLA", "XLA, no pages or mask", "torch", "FlashInfer", "heapq"
_OTHER_PROBLEM = "XLA, no pages or mask"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--verbose", action="store_true", help="list the kernels behind our times")


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    require_gpu()
    torch = _torch()
    has_flashinfer = torch is not None and importlib.util.find_spec("flashinfer") is not None
    if not has_flashinfer:
        note("FlashInfer is not installed, so its column stays empty")
    note(str(ceilings := Ceilings.measure()))
    with ThreadPoolExecutor() as pool:
        making = [pool.submit(make) for name in args.cases for make in CASES[name]()]
        problems = [job.result() for job in making]
        compiling = [
            {column: pool.submit(_compile, case, column) for column in case.jax}
            for case in problems
        ]
    programs = [{column: job.result() for column, job in jobs.items()} for jobs in compiling]

    table = []
    for case, compiled in zip(problems, programs, strict=True):
        _check(case, compiled)
        work = {column: repeating(f, case.inputs, _CALLS) for column, f in compiled.items()}
        if torch is not None and case.torch is not None:
            baseline, inputs = case.torch(torch, case.inputs)
            work["torch"] = repeating(baseline, inputs, _CALLS, lambda _: torch.cuda.synchronize())
        if has_flashinfer and case.flashinfer is not None:
            peer, inputs = case.flashinfer(torch, case.inputs)
            ours = compiled["ours"](*case.inputs[0])
            if not _agree(peer(*inputs[0]).float().cpu().numpy().reshape(ours.shape), ours):
                raise RuntimeError(f"{case.name}: FlashInfer does not give our result")
            work["FlashInfer"] = repeating(peer, inputs, _CALLS, lambda _: torch.cuda.synchronize())
        windows = profile(work)
        times = {column: busy(window.typical_call(_CALLS)) for column, window in windows.items()}
        # Paged attention's plan and mask are made once for all layers, so they do not count.
        for column in ("ours", "on mma") if "on mma" in times else ():
            times[column] = busy(
                k for k in windows[column].typical_call(_CALLS) if "_attention" in k.name
            )
        if case.host is not None:
            times["heapq"] = _wall_time(repeating(case.host, case.inputs, _CALLS))
        if args.verbose:
            kernels = windows["ours"].typical_call(_CALLS)
            note(f"{case.name}: " + ", ".join(f"{k.name} {k.duration:.1f}" for k in kernels))
        table.append(
            {
                "case": case.name,
                **{column: times.get(column) for column in _COLUMNS},
                "floor": ceilings.floor(case.moved_bytes, case.flops) or None,
                "% of copy": 100 * ceilings.floor(case.moved_bytes) / times["ours"] or None,
                "TFLOP/s": case.flops / times["ours"] / 1e6 or None,
            }
        )
    return table


def _torch() -> Any:
    if importlib.util.find_spec("torch") is not None:
        import torch

        if torch.cuda.is_available():
            return torch
    note("torch is not installed with CUDA, so its column stays empty")
    return None


def _compile(case: Case, column: str) -> Callable[..., Any]:
    """Our two back ends are compiled as the engine does it. The outside baseline is autotuned."""
    options = None if column == _OTHER_PROBLEM else GPU_COMPILER_OPTIONS
    return jax.jit(case.jax[column], compiler_options=options).lower(*case.inputs[0]).compile()


def _check(case: Case, compiled: dict[str, Callable[..., Any]]) -> None:
    inputs = case.inputs[0]
    expected = compiled["XLA"](*inputs)
    for column in compiled.keys() - {"XLA", _OTHER_PROBLEM}:
        if not jax.tree.all(jax.tree.map(_agree, compiled[column](*inputs), expected)):
            raise RuntimeError(f"{case.name}: '{column}' does not give XLA's result")
    if case.host is not None and not _agree(case.host(*inputs)[-1], expected.visibility):
        raise RuntimeError(f"{case.name}: heapq does not give XLA's result")


def _agree(ours: Any, theirs: Any) -> bool:
    if np.array_equal(ours, theirs) or ours.dtype.kind in "biu":
        return np.array_equal(ours, theirs)
    ours = np.asarray(ours, np.float32)
    theirs = np.asarray(theirs, np.float32)
    return bool(np.linalg.norm(ours - theirs) < _TOLERANCE * np.linalg.norm(theirs))


def _wall_time(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) / _CALLS * 1e6

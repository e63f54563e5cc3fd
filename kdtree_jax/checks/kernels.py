"""Runs each Mosaic kernel that a model needs beside its XLA twin, on one device."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from kdtree_jax.checks.deadline import within
from kdtree_jax.checks.finding import Finding, brief
from kdtree_jax.checks.op_calls import op_calls
from kdtree_jax.checks.op_inputs import random_inputs
from kdtree_jax.errors import HangError
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS
from pallas_kernels.attention.parts import Part
from pallas_kernels.backends import BackendError, Fallback, may_use_mosaic
from pallas_kernels.recording import OpCall

TOLERANCE = 2e-2  # between two bfloat16 results, each within 1e-2 of the truth
_FIX = "pass --kernel-backend xla, which is slower, and report this output to kdtree-jax"


class Trial(NamedTuple):
    call: OpCall
    kernel: Future[Compiled]
    twin: Future[Compiled]


def check_kernels(blueprint: Blueprint, options: Options, seconds: float) -> Iterator[Finding]:
    """One finding for each op. After a hang, it also raises `HangError`."""
    try:
        backends = blueprint.kernel_backends()
    except BackendError as error:
        yield Finding("FAIL", "kernels", str(error), "pass --kernel-backend auto")
        return
    if not may_use_mosaic(options.kernel_backend, None):
        yield Finding("note", "kernels", "every op runs in XLA here, so none is compared")
        return
    for name, backend in backends.items():
        if isinstance(backend, Fallback):
            yield Finding("note", name, f"runs in XLA, not in its kernel: {backend.reason}")
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        trials: dict[str, list[Trial]] = {}
        for call in op_calls(blueprint, options):
            if trial := _start(call, compilers):
                trials.setdefault(call.op.__name__, []).append(trial)
    for name, ours in trials.items():
        yield from _compare(name, ours, seconds)


def lower(call: OpCall, **changes: Any) -> Lowered:
    options = GPU_COMPILER_OPTIONS if jax.default_backend() == "gpu" else None
    function = jax.jit(partial(call.op, **call.static | changes), compiler_options=options)
    return function.lower(**call.arrays)


def _start(call: OpCall, compilers: ThreadPoolExecutor) -> Trial | None:
    """None if the op has no kernel for these shapes."""
    twin = lower(call, backend="xla")
    kernel = Future[Compiled]()
    try:
        lowered = lower(call)
    except Exception as error:  # as when the card has too little shared memory
        kernel.set_exception(error)
    else:
        if lowered.as_text() == twin.as_text():
            return None
        kernel = compilers.submit(lowered.compile)
    return Trial(call, kernel, compilers.submit(twin.compile))


def _compare(name: str, trials: list[Trial], seconds: float) -> Iterator[Finding]:
    differences = []
    for trial in trials:
        failure = partial(_failure, name, trial.call)
        try:
            differences.append(within(seconds, partial(_run, trial)))
        except HangError as error:
            yield failure(str(error))
            raise HangError(f"the kernel of {name} {error}; {_FIX}") from None
        except Exception as error:
            yield failure(f"failed ({brief(error)})")
            return
        if differences[-1] > TOLERANCE:
            size = f" by {differences[-1]:.1%}" if np.isfinite(differences[-1]) else ""
            yield failure(f"differs from XLA's result{size}")
            return
    yield Finding("ok", name, f"within {max(differences):.2%} of XLA at {len(trials)} shape(s)")


def _failure(name: str, call: OpCall, problem: str) -> Finding:
    firsts = {argument: jax.tree.leaves(value)[0] for argument, value in call.arrays.items()}
    shapes = ", ".join(f"{argument} {list(array.shape)}" for argument, array in firsts.items())
    return Finding("FAIL", name, f"its kernel {problem}\nwith {shapes}", _FIX)


def _run(trial: Trial) -> float:
    programs = trial.kernel.result(), trial.twin.result()
    inputs = jax.device_put(random_inputs(trial.call))
    ours, theirs = (_comparable(trial.call, program(**inputs)) for program in programs)
    return max(map(difference, ours, theirs))


def _comparable(call: OpCall, results: Any) -> list[np.ndarray]:
    if call.op.__name__ == "partial_attention":  # it packs floats into integers
        outputs, log2_sums = Part.unpack(results, call.arrays["q"].dtype)
        results = outputs, np.exp2(np.asarray(log2_sums))
    return jax.device_get(jax.tree.leaves(results))


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The relative error of the worst vector. Integers and infinities must be the same."""
    if ours.tobytes() == theirs.tobytes():
        return 0.0
    if not jax.dtypes.issubdtype(theirs.dtype, np.floating):
        return np.inf
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite]):
        return np.inf
    ours[~finite] = theirs[~finite] = 0
    sizes = np.maximum(np.linalg.norm(theirs, axis=-1), 1e-6)
    return float((np.linalg.norm(ours - theirs, axis=-1) / sizes).max())

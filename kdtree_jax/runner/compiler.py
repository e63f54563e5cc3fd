"""Compiles programs side by side, ahead of their first call. All XLA options are set here."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from kdtree_jax.errors import one_line
from kdtree_jax.runner import program_files

# Compiling Kimi's layers takes a gigabyte, and one thread cannot lower for more than these.
_MOST_THREADS = 8

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_graph_min_graph_size": 1,  # short runs of kernels between collectives are graphs too
    # cuBLAS's own choice of kernel. Tuning takes minutes of CPU time for each program, and scratch
    # memory that a full cache does not leave.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": False,  # or hosts would have to compile in the same order
    "xla_gpu_dot_merger_threshold_mb": 0,  # merging would copy the weights in every pass
}
# Kernels that do not depend on each other run at once. They cannot share buffers then.
_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# XLA's usual list of what CUDA graphs capture, and the collectives.
_CAPTURED_COLLECTIVES = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    ),
}
_ONLY_NCCL = {"xla_gpu_experimental_use_collective_kernels": ""}


class GpuOptions(NamedTuple):
    capture_collectives: bool = False
    fast_all_reduce: bool = False
    concurrent: bool = False

    def for_xla(self) -> dict[str, Any]:
        return (
            GPU_COMPILER_OPTIONS
            | (_CAPTURED_COLLECTIVES if self.capture_collectives else {})
            | ({} if self.fast_all_reduce else _ONLY_NCCL)
            | (_CONCURRENT if self.concurrent else {})
        )


class Program(NamedTuple):
    """All that decides a compiled program, in hashable form: a pytree is its structure and leaves.

    It is `function(*static, weights, read, state, inputs)`, and returns `state` and a report.
    """

    function: Callable[..., Any]
    static: tuple[Hashable, ...]
    arguments: tuple[PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]
    state_shardings: tuple[PyTreeDef, tuple[Any, ...]]
    report_spec: PartitionSpec
    mesh: Mesh
    gpu: GpuOptions | None  # None on a CPU

    def lower(self) -> Lowered:
        report = NamedSharding(self.mesh, self.report_spec)
        jitted = jax.jit(
            partial(self.function, *self.static),
            donate_argnums=2,
            keep_unused=True,  # or state that is merely overwritten would not keep its buffers
            out_shardings=(jax.tree.unflatten(*self.state_shardings), report),
            compiler_options=None if self.gpu is None else self.gpu.for_xla(),
        )
        return jitted.lower(*jax.tree.unflatten(*self.arguments))

    def path(self) -> Path | None:
        """A CPU has no Mosaic kernels to lower, so JAX's own cache serves it."""
        if self.gpu is None:
            return None
        name = self.function.__module__, self.function.__name__
        request = *name, *self.static, *self.arguments, self.gpu.for_xla()
        return program_files.path_for(request, self.mesh)


class _UnloadableError(Exception):
    """A program's file is damaged, or does not suit this machine."""


def compile_all(programs: Iterable[Program], advance: Callable[[], None]) -> list[Compiled]:
    """Lowering is Python, and happens in this thread, while others compile what it has lowered.

    `advance` is called twice for each program. As under `jax.jit`, an equal program is compiled
    only once, so engines over models of one shape share theirs.
    """
    started = []
    for program in programs:
        started.append((program, _start(program)))
        advance()
    futures = []
    for program, future in started:
        if isinstance(error := future.exception(), _UnloadableError):
            warnings.warn(f"{error}, so it is compiled again", stacklevel=1)
            future = _threads().submit(_compile, program.lower(), program.path())
        futures.append(future)
        advance()
    return [future.result() for future in futures]


@lru_cache(maxsize=512)
def _start(program: Program) -> Future[Compiled]:
    path = program.path()
    if path is not None and os.access(path, os.F_OK):
        future = _threads().submit(_load, path, program)
    else:
        future = _threads().submit(_compile, program.lower(), path)
    future.add_done_callback(_forget_a_failure)
    return future


def _load(path: Path, program: Program) -> Compiled:
    try:
        return program_files.load(path, program.mesh)
    except Exception as error:  # zlib, pickle and XLA each have their own
        problem = one_line(f"{type(error).__name__}: {error}", 200)
        raise _UnloadableError(f"{path} cannot be loaded ({problem})") from None


def _compile(lowered: Lowered, path: Path | None) -> Compiled:
    program = lowered.compile()
    if path is not None:
        program_files.write(path, program)
    return program


def _forget_a_failure(future: Future[Compiled]) -> None:
    """Compiling can fail for lack of memory, which need not happen again."""
    if future.exception() is not None:
        _start.cache_clear()


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "kdtree-compile")

"""Compiles programs side by side, ahead of their first call. All XLA options are set here."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from kdtree_jax.runner import program_files

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_graph_min_graph_size": 1,  # short runs of kernels between collectives are graphs too
    # cuBLAS's own choice of kernel. Tuning takes minutes of CPU time for each program, and scratch
    # memory that a full cache does not leave.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_dot_merger_threshold_mb": 0,  # merging would copy the weights in every pass
}

# Kernels that do not depend on each other run at once. They cannot share buffers then.
_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

# XLA's usual list, and the collectives. Its own all-reduce kernel cannot be captured.
_CAPTURED_COLLECTIVES = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,COLLECTIVES"
    ),
    "xla_gpu_experimental_use_collective_kernels": "",
}


class GpuOptions(NamedTuple):
    capture_collectives: bool = False
    concurrent: bool = False

    def for_xla(self) -> dict[str, Any]:
        return (
            GPU_COMPILER_OPTIONS
            | (_CAPTURED_COLLECTIVES if self.capture_collectives else {})
            | (_CONCURRENT if self.concurrent else {})
        )


def start_compiling(
    step: Callable[..., Any],
    static: tuple[Hashable, ...],
    arguments: tuple[Any, ...],
    *,
    donated: tuple[int, ...],
    out_shardings: Any,
    gpu: GpuOptions | None,
) -> Future[Compiled]:
    """Lowers `step(*static, *arguments)` here, and compiles it in another thread.

    `gpu` is None on a CPU. The arguments are shapes with shardings. As under `jax.jit`, an equal
    request gets the same program, so engines over models of one shape share theirs.
    """
    leaves, structure = jax.tree.flatten(arguments)
    return _start(step, static, tuple(leaves), structure, donated, out_shardings, gpu)


@lru_cache(maxsize=256)
def _start(
    step: Callable[..., Any],
    static: tuple[Hashable, ...],
    leaves: tuple[jax.ShapeDtypeStruct, ...],
    structure: Any,
    donated: tuple[int, ...],
    out_shardings: Any,
    gpu: GpuOptions | None,
) -> Future[Compiled]:
    options = None if gpu is None else gpu.for_xla()
    mesh = jax.tree.leaves(out_shardings)[0].mesh
    request = step.__module__, step.__name__, *static, leaves, structure, donated, out_shardings
    # A CPU has no Mosaic kernels to lower, so JAX's own cache serves it.
    path = program_files.path_for((*request, options), mesh) if options else None
    if path is not None and (contents := program_files.read(path)) is not None:
        future = _threads().submit(program_files.load, contents, mesh)
    else:
        jitted = jax.jit(
            partial(step, *static),
            donate_argnums=donated,
            out_shardings=out_shardings,
            compiler_options=options,
        )
        lowered = jitted.lower(*jax.tree.unflatten(structure, leaves))
        future = _threads().submit(_compile, lowered, path)
    future.add_done_callback(_forget_a_failure)
    return future


def _compile(lowered: Lowered, path: Path | None) -> Compiled:
    program = lowered.compile()
    if path is not None:
        program_files.write(path, program)
    return program


def _forget_a_failure(future: Future[Compiled]) -> None:
    """Loading a program can fail for lack of memory, which need not happen again."""
    if future.exception() is not None:
        _start.cache_clear()


@cache
def _threads() -> ThreadPoolExecutor:
    # Hosts share out autotuning, so they must compile in the same order.
    return ThreadPoolExecutor(1 if jax.distributed.is_initialized() else os.cpu_count())

"""Tries the all-reduce that every layer needs."""

import os
import time
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float32

from kdtree_jax.checks.deadline import DEADLINE_SECONDS, within
from kdtree_jax.checks.finding import Finding, brief
from kdtree_jax.errors import HangError, MachineError
from kdtree_jax.layers.runtime import per_shard
from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS
from kdtree_jax.sharding import MESH_AXIS, is_gpu, make_mesh

# Over NVLink, XLA runs an all-reduce of up to 4 MiB with a kernel of its own, and a larger one with
# NCCL. Both connect through NCCL, so the large one goes first and takes the blame for that.
# A CPU has one way for both.
_LARGE_KIB = 16 * 1024
_SMALL_KIB = 16


def check_all_reduce(shards: int, seconds: float = DEADLINE_SECONDS) -> Iterator[Finding]:
    """Stops at the first failure. After a hang, it also raises `HangError`."""
    if shards == 1:
        return
    mesh = make_mesh(shards)
    for kib in (_SMALL_KIB,) if jax.default_backend() == "cpu" else (_LARGE_KIB, _SMALL_KIB):
        what = f"{kib:,} KiB over {shards} devices"
        try:
            took = within(seconds, partial(_time_all_reduce, mesh, kib * 1024))
        except Exception as error:
            problem = str(error) if isinstance(error, MachineError) else f"failed ({brief(error)})"
            finding = Finding("FAIL", "all-reduce", f"{what} {problem}", _fix(kib))
            yield finding
            if isinstance(error, HangError):
                raise HangError(_sentence(finding)) from None
            return
        yield Finding("ok", "all-reduce", f"{what} in {took * 1e3:.2f} ms")


def require_all_reduce(shards: int) -> None:
    """For a command that is about to download and load weights."""
    for finding in list(check_all_reduce(shards, DEADLINE_SECONDS)):
        if finding.verdict == "FAIL":
            raise MachineError(_sentence(finding))


def _sentence(finding: Finding) -> str:
    return f"an all-reduce of {finding.detail}; {finding.fix}"


def _time_all_reduce(mesh: Mesh, size: int) -> float:
    """The seconds of a second run, with its dispatch. `size` is in bytes on each device."""
    # Small whole numbers, whose sum is exact in any order.
    pattern = (np.arange(size // 4) % 251).astype(np.float32)
    factors = np.arange(1, mesh.size + 1, dtype=np.float32)[:, None]
    rows = PartitionSpec(MESH_AXIS)
    everything = factors * pattern
    values = jax.make_array_from_callback(
        everything.shape, NamedSharding(mesh, rows), everything.__getitem__
    )
    options = GPU_COMPILER_OPTIONS if is_gpu(mesh) else None
    program = jax.jit(per_shard(_all_reduce, mesh, rows, rows), compiler_options=options)
    program(values).block_until_ready()
    start = time.perf_counter()
    totals = program(values).block_until_ready()
    took = time.perf_counter() - start
    for shard in totals.addressable_shards:
        if not np.array_equal(np.asarray(shard.data)[0], factors.sum() * pattern):
            raise MachineError(f"gave a wrong sum on {shard.device}")
    return took


def _all_reduce(values: Float32[Array, "1 N"]) -> Float32[Array, "1 N"]:
    return lax.psum(values, MESH_AXIS)


def _fix(kib: int) -> str:
    if jax.default_backend() == "cpu":
        return "check that every host runs the same command, and can reach the others on any port"
    if kib == _SMALL_KIB:
        return (
            "a large one works, so leave small ones to NCCL too, with "
            "XLA_FLAGS=--xla_gpu_experimental_use_collective_kernels="
        )
    fixes = []
    if os.environ.get("NCCL_P2P_DISABLE") != "1":
        fixes.append("set NCCL_P2P_DISABLE=1, since peer-to-peer copies fail on some PCIe hosts")
    if jax.process_count() > 1:
        fixes.append("set NCCL_SOCKET_IFNAME to the network that joins the hosts")
    fixes.append("in a container, give /dev/shm more room (--ipc=host)")
    return f"{'; or '.join(fixes)}. NCCL_DEBUG=INFO shows where it stops"

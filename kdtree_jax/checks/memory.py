"""Plans the devices' memory, and sees that it is really free."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from kdtree_jax.checks.finding import Finding, gigabytes
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading.device_memory import DeviceMemory, fraction_variable
from kdtree_jax.loading.offload_plan import OffloadPlan
from kdtree_jax.options import Options
from kdtree_jax.sharding import REPLICATED, make_mesh

_PIECE_BYTES = 2**28


def check_memory(options: Options, shards: int) -> Iterator[Finding]:
    """`shards` counts the devices that are here. The options may ask for more."""
    memory = DeviceMemory.here(shards)
    try:
        plan = EngineConfig.make(options, memory=memory).plan
    except UserError as error:
        yield _failure("memory", error)
        return
    yield Finding("ok", "memory", plan.describe())
    if plan.offloading is not None:
        yield _check_host(plan.offloading)
    # The plan goes by JAX's share of each card, whatever other processes hold.
    if memory.fraction is not None and (held := _hold(plan.total_bytes, shards)) is not None:
        yield Finding(
            "FAIL",
            "free memory",
            f"a card gave {gigabytes(held)} of the {gigabytes(plan.total_bytes)} in the plan",
            f"stop the other processes that nvidia-smi lists, or lower {fraction_variable()}",
        )


def _check_host(offloading: OffloadPlan) -> Finding:
    try:
        offloading.require_room()
    except UserError as error:
        return _failure("host memory", error)
    return Finding("ok", "host memory", f"it can spare {gigabytes(offloading.size)} for pages")


def _failure(name: str, error: UserError) -> Finding:
    problem, _, fix = str(error).partition("; ")
    return Finding("FAIL", name, problem, fix)


def _hold(size: int, shards: int) -> int | None:
    """Takes `size` bytes on every device for a moment. If it cannot, returns how many it got."""
    everywhere = NamedSharding(make_mesh(shards), REPLICATED)
    piece = jax.jit(partial(jnp.zeros, _PIECE_BYTES // 4, jnp.int32), out_shardings=everywhere)
    pieces: list[jax.Array] = []
    try:
        while len(pieces) < size // _PIECE_BYTES - 1:  # one less, for the allocator's holes
            pieces.append(piece().block_until_ready())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return len(pieces) * _PIECE_BYTES
    return None

"""The device mesh, and the table that maps weights' logical axes onto it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kdtree_jax.errors import UserError, require_int

MESH_AXIS = "model"
REPLICATED = PartitionSpec()
Axes = tuple[str | None, ...]

# Every device holds a slice of every expert, so the load is even however tokens are routed.
_MESH_AXIS_OF = {
    "heads": MESH_AXIS,
    "ffn": MESH_AXIS,
    "vocab": MESH_AXIS,
    "taps": MESH_AXIS,
    "pages": MESH_AXIS,
    "experts": None,
    "blocks": None,
    None: None,
}


def partition_spec(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(_MESH_AXIS_OF[axis] for axis in axes))


def is_split(axes: Axes) -> bool:
    return any(_MESH_AXIS_OF[axis] for axis in axes)


def allowed_shards(split_sizes: Mapping[str, int]) -> list[int]:
    """The device counts that divide every size that tensor parallelism splits."""
    common = int(np.gcd.reduce(list(split_sizes.values())))
    return [shards for shards in range(1, common + 1) if common % shards == 0]


def choose_shards(requested: int | None, devices: int, split_sizes: Mapping[str, int]) -> int:
    allowed = allowed_shards(split_sizes)
    if requested is None:
        return max(shards for shards in allowed if shards <= devices)
    requested = require_int("tensor_parallel_size", requested, 1)
    for name, size in split_sizes.items():
        if size % requested:
            raise UserError(
                f"tensor_parallel_size {requested} does not divide {name} ({size}); "
                f"this model allows {', '.join(map(str, allowed))}"
            )
    return requested


def is_gpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "gpu")


def make_mesh(shards: int) -> Mesh:
    devices = jax.devices()
    if shards > len(devices):
        raise UserError(
            f"tensor_parallel_size is {shards}, but JAX found {len(devices)} "
            f"{devices[0].platform} device(s)"
        )
    if len({device.process_index for device in devices[:shards]}) < jax.process_count():
        raise UserError(
            f"tensor_parallel_size {shards} leaves some of the {jax.process_count()} processes "
            f"without a device; together they have {len(devices)}"
        )
    return Mesh(np.array(devices[:shards]), (MESH_AXIS,))


def device_zeros(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> jax.Array:
    """Copied from the host, since `jnp.zeros` would compile a program for each shape."""
    shard = np.zeros(sharding.shard_shape(shape), jax.numpy.dtype(dtype))
    return jax.make_array_from_callback(shape, sharding, lambda _: shard.copy())

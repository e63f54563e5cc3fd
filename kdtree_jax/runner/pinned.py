"""Copies between the devices and pinned host memory. They run beside the steps, in no order.

Each shard is copied by itself. On several hosts JAX would copy a whole array with a program, and
the steps after it would wait.
"""

import jax
import numpy as np
from jax.sharding import Mesh, SingleDeviceSharding

_PINNED = "pinned_host"


def reserve(regions: list[int], mesh: Mesh) -> None:
    """Has XLA pin these regions for each of this host's devices, and keep them for later arrays.

    Pinning is slow and holds up the device. And left to grow, XLA's pool doubles with each step,
    far past the size that was asked for. An array of just over half a region makes it take that.
    """
    for device in mesh.local_devices:
        for region in regions:
            zeros = np.zeros(region // 8 + 1, np.int32)
            jax.device_put(zeros, _memory(device, _PINNED)).block_until_ready()


def to_host(array: jax.Array) -> list[jax.Array]:
    """This host's shards."""
    return _copies([shard.data for shard in array.addressable_shards], _PINNED)


def to_devices(shards: list[jax.Array], like: jax.Array) -> jax.Array:
    copies = _copies(shards, "device")
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, copies)


def _copies(shards: list[jax.Array], kind: str) -> list[jax.Array]:
    return jax.device_put(shards, [_memory(shard.device, kind) for shard in shards])


def _memory(device: jax.Device, kind: str) -> SingleDeviceSharding:
    return SingleDeviceSharding(device, memory_kind=kind)

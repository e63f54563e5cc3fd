"""Streams a checkpoint's arrays to their shards, holding only a few on the host at a time."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import Parameter, named_parameters, sharding_of, with_values
from kdtree_jax.loading.huggingface import HuggingFaceReader
from kdtree_jax.loading.locate import Source
from kdtree_jax.loading.orbax import OrbaxReader, is_orbax
from kdtree_jax.loading.stored import Loadable, NamedArrays, Reader


def open_checkpoint(source: Source, model: Loadable) -> Reader:
    if source.is_preset:
        raise UserError(f"preset:{source.folder.name} has no weights; set load_format to dummy")
    return (OrbaxReader if is_orbax(source) else HuggingFaceReader)(source, model)


def with_progress(arrays: NamedArrays, model: Any, label: str, delay: float = 2) -> NamedArrays:
    """Shows a bar on process 0's stderr, if the work takes longer than `delay` seconds."""
    weights = named_parameters(model)
    total = sum(weight.size for weight in weights.values())
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    quiet = jax.process_index() != 0
    with tqdm(desc=label, total=total, delay=delay, bar_format=layout, disable=quiet) as bar:
        for name, array in arrays:
            yield name, array
            bar.update(array.size)


def load_onto[M](model: M, reader: Reader, mesh: Mesh, label: str) -> M:
    weights, values = named_parameters(model), {}
    arrays = with_progress(reader.arrays(), model, label)
    with ThreadPoolExecutor(1) as disk, ThreadPoolExecutor(len(mesh.local_devices)) as devices:
        # The next array is read while this one is copied to the devices.
        pending = disk.submit(next, arrays, None)
        while item := pending.result():
            pending = disk.submit(next, arrays, None)
            name, array = item
            values[name] = _put(array, weights[name], mesh, devices)
    return with_values(model, values)


def _put(array: np.ndarray, weight: Parameter, mesh: Mesh, pool: ThreadPoolExecutor) -> jax.Array:
    # Some exports have float16 scales, which bfloat16 would round.
    dtype = array.dtype if weight.role == "int4_scales" else weight.dtype
    sharding = sharding_of(weight, mesh)
    slices = sharding.addressable_devices_indices_map(array.shape)

    def put_shard(device: Any) -> jax.Array:
        shard = np.ascontiguousarray(array[slices[device]], dtype)
        return jax.device_put(shard, device).block_until_ready()

    shards = list(pool.map(put_shard, slices))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

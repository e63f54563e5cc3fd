"""Streams a checkpoint's arrays to their shards, holding only a few on the host at a time."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import (
    Parameter,
    named_parameters,
    sharding_of,
    stored_shape,
    with_values,
)
from kdtree_jax.layers.prepare import fill_and_prepare
from kdtree_jax.loading.fingerprint import Fingerprint
from kdtree_jax.loading.huggingface import HuggingFaceReader
from kdtree_jax.loading.locate import Source
from kdtree_jax.loading.orbax import OrbaxReader, is_orbax, orbax_files
from kdtree_jax.loading.stored import Loadable, NamedArrays, Reader
from kdtree_jax.loading.weight_files import refuse_rival_weights, shard_files
from kdtree_jax.sharding import is_gpu


def open_checkpoint(source: Source, model: Loadable) -> Reader:
    if source.is_preset:
        raise UserError(f"preset:{source.folder.name} has no weights; set load_format to dummy")
    refuse_rival_weights(source)
    return (OrbaxReader if is_orbax(source) else HuggingFaceReader)(source, model)


def weight_file_names(source: Source) -> Sequence[str]:
    refuse_rival_weights(source)
    return (orbax_files if is_orbax(source) else shard_files)(source)


def with_progress(arrays: NamedArrays, model: Any, label: str, delay: float = 2) -> NamedArrays:
    """Shows a bar on process 0's stderr, if the work takes longer than `delay` seconds."""
    weights = named_parameters(model)
    total = sum(math.prod(stored_shape(weight)) for weight in weights.values())
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    quiet = jax.process_index() != 0
    with tqdm(desc=label, total=total, delay=delay, bar_format=layout, disable=quiet) as bar:
        for name, array in arrays:
            yield name, array
            bar.update(array.size)


def load_onto(
    reader: Reader, mesh: Mesh, label: str, fingerprint: Fingerprint | None = None
) -> Any:
    """The reader's model, with its weights on the devices."""
    return filled(reader.model, _placed_arrays(reader, mesh, label, fingerprint), mesh)


def filled[M](model: M, arrays: Iterable[tuple[str, jax.Array]], mesh: Mesh) -> M:
    """Takes a checkpoint's layout, and gives the one that runs fastest on these devices."""
    if is_gpu(mesh):
        return fill_and_prepare(model, arrays, mesh)
    # A CPU has no launches to save, and its heap would keep the holes.
    return with_values(model, dict(arrays))


def _placed_arrays(
    reader: Reader, mesh: Mesh, label: str, fingerprint: Fingerprint | None
) -> Iterator[tuple[str, jax.Array]]:
    weights = named_parameters(reader.model)
    arrays = with_progress(reader.arrays(), reader.model, label)
    with ThreadPoolExecutor(1) as disk, ThreadPoolExecutor(len(mesh.local_devices)) as devices:
        # The next array is read while this one is copied to the devices.
        pending = disk.submit(next, arrays, None)
        while item := pending.result():
            pending = disk.submit(next, arrays, None)
            name, array = item
            if fingerprint is not None:
                fingerprint.add(name, array)
            dtype = _device_dtype(array.dtype, weights[name], reader.model)
            yield name, put_shards(array, weights[name], dtype, mesh, devices)


def keeps_scales_exact(model: Any) -> bool:
    """The experts' kernel takes only bfloat16 scales, where XLA takes any."""
    return model.kernel_backends()["routed_experts"] != "mosaic"


def _device_dtype(stored: np.dtype, weight: Parameter, model: Any) -> np.dtype:
    """Some exports have float16 or float32 INT4 scales. They stay exact wherever they can."""
    if weight.role != "int4_scales" or stored == weight.dtype:
        return weight.dtype
    if keeps_scales_exact(model):
        return np.dtype(np.float16 if stored == np.float16 else np.float32)
    problem = f"the checkpoint's {stored} INT4 scales are rounded to bfloat16 for the kernel"
    warnings.warn(problem, stacklevel=1)
    return weight.dtype


def put_shards(
    array: np.ndarray,
    weight: Parameter,
    dtype: np.dtype,
    mesh: Mesh,
    pool: ThreadPoolExecutor,
    *,
    copy: bool = False,
) -> jax.Array:
    """Without `copy`, a CPU device may keep the array's own memory."""
    sharding = sharding_of(weight, mesh)
    slices = sharding.addressable_devices_indices_map(weight.shape)
    rows = sharding.shard_shape(weight.shape)[0]

    def put_shard(device: Any) -> jax.Array:
        shard = np.array(array[slices[device]], dtype, order="C", copy=copy or None)
        if len(shard) < rows:  # this shard has the weight's padding
            shard = np.concatenate([shard, np.zeros((rows - len(shard), *shard.shape[1:]), dtype)])
        return jax.device_put(shard, device).block_until_ready()

    shards = list(pool.map(put_shard, slices))
    return jax.make_array_from_single_device_arrays(weight.shape, sharding, shards)

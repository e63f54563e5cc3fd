"""Reads tensors from safetensors files into buffers that the caller owns.

The safetensors package returns a new array for each tensor. Reading by offset lets many threads
fill one stacked array of experts at once, with no second copy and no mapped pages.
"""

import math
import os
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.fields import parse_json, refuse_lfs_pointer

DTYPES = {
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_COMPARED_VALUES = 2**22


class Stored(NamedTuple):
    """Where one tensor lies."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            header_bytes = int.from_bytes(start[:8], "little")
            data_start = 8 + header_bytes
            if header_bytes > _MAX_HEADER_BYTES or data_start > size:
                raise UserError(f"{path} is truncated or not a safetensors file; download it again")
            file.seek(8)
            header = parse_json(file.read(header_bytes), f"the header of {path}")
    except OSError as error:
        raise UserError(f"cannot read the shard {path}: {error.strerror}") from None

    tensors = {}
    end = data_start
    try:
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, last = (data_start + offset for offset in entry["data_offsets"])
            tensors[name] = stored = Stored(path, entry["dtype"], tuple(entry["shape"]), first)
            dtype = DTYPES.get(stored.dtype)
            if first < data_start or (
                dtype and last - first != math.prod(stored.shape) * dtype.itemsize
            ):
                raise ValueError(name)
            end = max(end, last)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"the header of {path} is damaged; download it again") from None
    if end != size:
        problem = "truncated" if size < end else "damaged"
        raise UserError(f"{path} is {problem}: it has {size} bytes, not {end}; download it again")
    return tensors


def same_values(first: Stored, second: Stored) -> bool:
    """Compares two tensors a piece at a time, whatever their dtypes."""
    if first.shape != second.shape or not {first.dtype, second.dtype} <= DTYPES.keys():
        return False
    size = math.prod(first.shape)

    def piece(tensor: Stored, start: int) -> np.ndarray:
        values = np.empty(min(_COMPARED_VALUES, size - start), DTYPES[tensor.dtype])
        read_into(values.view(np.uint8), tensor.path, tensor.offset + start * values.itemsize)
        return values.astype(np.float32)

    starts = range(0, size, _COMPARED_VALUES)
    return all(np.array_equal(piece(first, start), piece(second, start)) for start in starts)


def read_into(buffer: np.ndarray, path: Path, offset: int) -> None:
    """Fills a flat array of bytes from `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(buffer.data) != len(buffer):
            raise UserError(f"{path} became shorter while it was being read")

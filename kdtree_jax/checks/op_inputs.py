"""Seeded random arguments that an op accepts, made on the host so that nothing is compiled.

An argument's name says what it must hold, and means the same in every op.
"""

from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np

from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.attention.parts import TAIL, Part
from pallas_kernels.experts.packing import GROUP
from pallas_kernels.fp8 import rows as fp8_rows
from pallas_kernels.recording import OpCall

# A large array repeats this many values, which is far quicker than drawing a billion. It is prime,
# so no stride of a kernel lines up with it.
_PERIOD = 1_000_003
_MATRICES = "weight", "gate_up", "gate", "up", "down", "shared_down", "key_up", "value_up"
_INT4_DEVIATION = 4.6

Shape = tuple[int, ...]


def random_inputs(call: OpCall) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def make(path: jax.tree_util.KeyPath, array: jax.ShapeDtypeStruct) -> np.ndarray:
        # A field of a named tuple, such as a packed matrix's `scales`, goes by its own name.
        name = getattr(path[-1], "name", path[0].key)
        if name == "words":
            return _words(path[0].key, array.shape)
        is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
        values = (_floats if is_float else _integers)(name, array, call.arrays, rng)
        return np.broadcast_to(values, array.shape).astype(array.dtype, order="C", copy=False)

    return jax.tree.map_with_path(make, call.arrays)


def _floats(name: str, array: Any, _: dict[str, Any], rng: np.random.Generator) -> Any:
    shape = array.shape
    match name:
        # The next two keep scores apart, since either back end may rank a near-tie first.
        case "logits":
            return 6 * _shuffled(shape, rng) / shape[-1] - 3
        case "bias":
            return rng.integers(0, 2, shape)
        case "top_log_probs":
            return -rng.exponential(0.7, shape).cumsum(-1)
        case "scales":
            spread = (shape[-1] * GROUP) ** -0.5 / _INT4_DEVIATION
        case _:
            spread = shape[-1] ** -0.5 if name in _MATRICES else 1
    return _repeated((_normal() * spread).astype(array.dtype), shape, rng)


def _integers(name: str, array: Any, others: dict[str, Any], rng: np.random.Generator) -> Any:
    shape = array.shape
    index = np.arange(shape[-1] if shape else 1)
    match name:
        case "expert_ids":
            experts = jax.tree.leaves(others["gate"])[0].shape[0]
            return _shuffled((shape[0], experts), rng)[:, : shape[1]]
        case "child_rows":
            return rng.integers(-1, shape[1], shape)
        case "live":
            return index % 5 != 1
        # FP8 rows. A write copies any bits, but attention needs those of ordinary entries.
        case "cache" | "entries" if "entries" in others:
            return _repeated(rng.integers(-(2**15), 2**15, _PERIOD, np.int16), shape, rng)
        case "cache" if "key_up" in others:  # expanded attention's queries are not absorbed
            return _fp8_rows(shape, shape[-1] + others["key_up"].shape[1] // 2, rng)
        case "cache":
            return _fp8_rows(shape, others["q"].shape[-1], rng)
        case "page_table":
            return rng.integers(0, _pages(others), shape)
        case "lengths":
            most = others["page_table"].shape[1] * PAGE_SIZE
            return rng.integers(most // 2, most, shape)
        case "visibility":
            return (rng.random(shape) < 0.5) | (index == 0)
        case "parts":
            dtype = others["value_up"].dtype
            outputs = _repeated(_normal().astype(dtype), (*shape[:-1], shape[-1] - TAIL), rng)
            return Part(*jax.device_put((outputs, _repeated(_normal(), shape[:-1], rng)))).pack()
        # One prompt, which fills its pages and ends with this pass's tiles.
        case "length":
            return others["pages"].size * PAGE_SIZE
        case "starts":
            return (others["pages"].size - len(index) + index) * PAGE_SIZE
        # Together, these two name each place in the cache at most once.
        case "pages":
            return rng.permutation(_pages(others))[index % _pages(others)]
        case "rows":
            return (index // _pages(others) + 37 * (index % _pages(others))) % PAGE_SIZE
        case "sources":
            return rng.integers(0, others["entries"].shape[1], shape)
        # A binary tree whose node i holds token i. The target always picks one of the children.
        case "next_token":
            return np.where(2 * index + 1 < len(index), 2 * index + 1, -1)
        case "next_sibling":
            return np.where((index % 2 == 1) & (index + 1 < len(index)), index + 1, -1)
        case "target_token_ids":
            return 2 * index + rng.integers(1, 3, shape)
    return index  # token ids and depths


@lru_cache(maxsize=3)  # gate, up and down: a gigabyte together, and the same in several calls
def _words(argument: str, shape: Shape) -> np.ndarray:
    rng = np.random.default_rng(list(argument.encode()))
    return _repeated(rng.integers(-(2**31), 2**31, _PERIOD, np.int32), shape, rng)


def _fp8_rows(shape: Shape, width: int, rng: np.random.Generator) -> np.ndarray:
    """Of entries of `width` values."""
    entries = jax.device_put(_repeated(_normal(), (*shape[:-1], width), rng))
    return np.asarray(jax.jit(fp8_rows.pack, static_argnums=1)(entries, 2 * (width - shape[-1])))


def _pages(arguments: dict[str, Any]) -> int:
    return jax.tree.leaves(arguments["cache"])[0].shape[0]


def _shuffled(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Each row holds 0, 1, 2, ... in an order of its own."""
    return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)


def _repeated(values: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return np.resize(np.roll(values, rng.integers(len(values))), shape)


@cache
def _normal() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_PERIOD, np.float32)

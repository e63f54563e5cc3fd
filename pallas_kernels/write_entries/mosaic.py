"""Writes entries in Mosaic GPU: one launch, where XLA takes one for each layer.

A block copies one token's entries in a few layers. It reads them all before it writes, so that
it waits for memory once.
"""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int32, Num

from pallas_kernels import lanes
from pallas_kernels.layouts import THREADS

_LAYERS_A_BLOCK = 4
_PIECE_WORDS = 4  # that a thread moves at once
_PIECE_BYTES = 4 * _PIECE_WORDS


def why_unsupported(cache: Sequence[Num[Array, "pages rows width"]]) -> str | None:
    if len(cache) < 2:
        return "it saves no launch"
    if cache[0].shape[-1] * cache[0].dtype.itemsize % _PIECE_BYTES:
        return f"an entry must be a multiple of {_PIECE_BYTES} bytes"
    return None


@jax.jit
def write_entries(
    cache: Sequence[Num[Array, "pages rows width"]],
    entries: Num[Array, "layers T width"],
    sources: Int32[Array, "M"],
    pages: Int32[Array, "M"],
    rows: Int32[Array, "M"],
) -> tuple[Num[Array, "pages rows width"], ...]:
    in_place = list(map(jax.new_ref, cache))
    lanes.kernel(
        _write_kernel,
        out_type=[],
        scratch_types=[],
        # Only the last axis may have over 65,535 blocks.
        grid=(pl.cdiv(len(cache), _LAYERS_A_BLOCK), len(sources)),
        grid_names=("group", "token"),
        kernel_name="write_entries",
    )(in_place, entries, sources, pages, rows)
    return tuple(map(jax.freeze, in_place))


def _write_kernel(cache: Any, entries: Any, sources: Any, pages: Any, rows: Any) -> None:
    token = lax.axis_index("token")
    source, page, row = sources[token], pages[token], rows[token]

    def copy(layers: Sequence[int]) -> None:
        # Indexing by the page keeps the offsets small, also in a layer of over 2^31 values.
        _copy_entry([(entries.at[layer, source], cache[layer].at[page, row]) for layer in layers])

    for group, layers in enumerate(batched(range(len(cache)), _LAYERS_A_BLOCK)):
        is_ours = (lax.axis_index("group") == group) & (page < cache[0].shape[0])
        pl.when(is_ours)(partial(copy, layers))


def _copy_entry(pairs: Sequence[tuple[Any, Any]]) -> None:
    """From the first of each pair of refs to the second."""
    [width] = pairs[0][0].shape
    piece = _PIECE_BYTES // jnp.dtype(pairs[0][0].dtype).itemsize
    for start in range(0, width, THREADS * piece):
        columns = start + lanes.thread_ids() * piece
        inside = jnp.minimum(columns, width - piece)
        pieces = [lanes.read(origin, inside, words=_PIECE_WORDS) for origin, _ in pairs]
        for (_, destination), words in zip(pairs, pieces, strict=True):
            lanes.write(destination, inside, words, columns < width)

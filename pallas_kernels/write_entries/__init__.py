"""Writes tokens' entries into the pages of every layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Num

from pallas_kernels.backends import Backend, may_use_mosaic
from pallas_kernels.checks import Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.write_entries import mosaic, xla


@recordable
def write_entries(
    cache: Sequence[Num[Array, "pages rows width"]],
    entries: Num[Array, "layers T width"],
    sources: Int[Array, "M"],
    pages: Int[Array, "M"],
    rows: Int[Array, "M"],
    *,
    backend: Backend = "auto",
) -> tuple[Num[Array, "pages rows width"], ...]:
    """In each layer, puts entry `sources[m]` at `[pages[m], rows[m]]`.

    A write to a page past the last is dropped. The others must have distinct places.
    """
    check = Arguments("write_entries")
    cache = [check.array("cache", each, "pages rows width", jnp.number) for each in cache]
    entries = check.array("entries", entries, "layers T width", cache[0].dtype)
    if len(entries) != len(cache):
        raise ValueError(f"write_entries: {len(cache)} layers of cache, {len(entries)} of entries")
    places = (
        check.integers("sources", sources, "M"),
        check.integers("pages", pages, "M"),
        check.integers("rows", rows, "M"),
    )
    kernel = mosaic if may_use_mosaic(backend, mosaic.why_unsupported(cache)) else xla
    with jax.enable_x64(False):
        return kernel.write_entries(cache, entries, *places)

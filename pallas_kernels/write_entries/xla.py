"""Writes entries in plain JAX, with a scatter for each layer."""

from collections.abc import Sequence

from jaxtyping import Array, Int32, Num


def write_entries(
    cache: Sequence[Num[Array, "pages rows width"]],
    entries: Num[Array, "layers T width"],
    sources: Int32[Array, "M"],
    pages: Int32[Array, "M"],
    rows: Int32[Array, "M"],
) -> tuple[Num[Array, "pages rows width"], ...]:
    return tuple(
        layer.at[pages, rows].set(new.take(sources, 0, mode="clip"), mode="drop")
        for layer, new in zip(cache, entries, strict=True)
    )

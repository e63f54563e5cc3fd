"""The paged cache: one [pages, 64, width] array for each layer."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int32, Num, Shaped

from kdtree_jax.sharding import is_split, partition_spec
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.backends import Backend
from pallas_kernels.fp8 import rows as fp8_rows
from pallas_kernels.write_entries import write_entries

Pages = Num[Array, "pages 64 row"]  # a row is an entry, or its FP8 form
Cache = tuple[Pages, ...]
# A page table's entry for a page that is not granted. It is out of range, so writes are dropped.
NO_PAGE = 2**30


class Share(NamedTuple):
    """The keys that one device attends to, if the devices split the cache's pages."""

    page_table: Int32[Array, "B P"]  # its own pages of each context, with no gaps
    lengths: Int32[Array, "B"]  # tokens in those
    visibility: Bool[Array, "B shards*Q Q"]  # for each device's queries in turn


@jax.tree_util.register_static
class Prompts(Enum):
    """Whose tokens a pass holds. It is known when the pass is compiled."""

    ANY = auto()
    ONE = auto()


class Riders(NamedTuple):
    """R trees of N nodes that a prefill pass verifies, in tiles that no prompt uses.

    Only attention tells them from the prompts' tokens.
    """

    places: Int32[Array, "R N"]  # among the pass's tokens. An idle row may lie past their end
    metadata: "AttentionMetadata"

    def take(self, tokens: Shaped[Array, "B Q *rest"]) -> Shaped[Array, "R N *rest"]:
        return lax.collapse(tokens, 0, 2).take(self.places, 0, mode="fill", fill_value=0)

    def put(
        self, tokens: Shaped[Array, "B Q *rest"], nodes: Shaped[Array, "R N *rest"]
    ) -> Shaped[Array, "B Q *rest"]:
        flat = lax.collapse(tokens, 0, 2).at[self.places]
        return flat.set(nodes, mode="drop", unique_indices=True).reshape(tokens.shape)


class AttentionMetadata(NamedTuple):
    """Where Q new tokens sit, and what they see besides the cached context."""

    page_table: Int32[Array, "B P"]
    lengths: Int32[Array, "B"]  # cached tokens
    depths: Int32[Array, "B Q"]  # positions, counted from the end of the cache
    visibility: Bool[Array, "B Q Q"]
    # Packed prefill only: how many of each row's tokens a layer caches before it attends.
    write_counts: Int32[Array, "B"] | None = None
    share: Share | None = None
    riders: Riders | None = None
    prompts: Prompts = Prompts.ANY

    @property
    def positions(self) -> Int32[Array, "B Q"]:
        positions = self.lengths[:, None] + self.depths
        if self.riders is None:
            return positions
        return self.riders.put(positions, self.riders.metadata.positions)

    def write_ahead(self, pages: Pages, kv: Float[Array, "B Q width"]) -> Pages:
        """The pages to attend to. In packed prefill, a row's context may be in this very pass."""
        if self.write_counts is None:
            return pages
        return append((pages,), kv[None], self.page_table, self.lengths, self.write_counts)[0]

    @classmethod
    def of_sequence(
        cls, page_table: Int32[Array, "B P"], lengths: Int32[Array, "B"], count: int
    ) -> "AttentionMetadata":
        """`count` consecutive tokens under a causal mask."""
        depths = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (len(lengths), count))
        return cls(page_table, lengths, depths, depths[:, :, None] >= depths[:, None, :])


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    width: int  # over all devices
    dtype: str
    axis: str | None = None  # the logical axis of an entry, if devices split it
    splits_pages: bool = False  # whether each page is on one device alone
    fp8_rank: int | None = None  # if pages hold FP8 rows: the width of an entry's latent

    @property
    def spec(self) -> PartitionSpec:
        return partition_spec(("pages" if self.splits_pages else None, None, self.axis))

    @property
    def entry_spec(self) -> PartitionSpec:
        """Of new entries [layers, B, Q, width], which are in no page yet."""
        return partition_spec((None, None, None, self.axis))

    @property
    def row(self) -> tuple[int, str]:
        """The width and the dtype of an entry in its page."""
        if self.fp8_rank is None:
            return self.width, self.dtype
        return fp8_rows.row_width(self.width, self.fp8_rank), fp8_rows.DTYPE

    def entry_bytes(self, shards: int) -> int:
        """Of one token's cached entries in all layers, on a device that has them."""
        return self._bytes(shards, *self.row)

    def new_entry_bytes(self, shards: int) -> int:
        """The same, before they are cached."""
        return self._bytes(shards, self.width, self.dtype)

    def _bytes(self, shards: int, width: int, dtype: str) -> int:
        width = width // shards if is_split((self.axis,)) else width
        return self.layers * width * jnp.dtype(dtype).itemsize

    def pages_per_device(self, pages: int, shards: int) -> int:
        return -(-pages // shards) if self.splits_pages else pages

    def bytes_per_device(self, pages: int, shards: int) -> int:
        return self.pages_per_device(pages, shards) * PAGE_SIZE * self.entry_bytes(shards)

    def bytes_per_token(self, shards: int) -> int:
        """On the average device."""
        return self.bytes_per_device(shards, shards) // (shards * PAGE_SIZE)

    def allocate(self, pages: int, mesh: Mesh) -> Cache:
        if self.splits_pages:
            pages = self.pages_per_device(pages, mesh.size) * mesh.size
        width, dtype = self.row
        shape = (pages, PAGE_SIZE, width)
        sharding = NamedSharding(mesh, self.spec)
        return tuple(jnp.zeros(shape, dtype, device=sharding) for _ in range(self.layers))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def append(
    cache: Cache,
    kv: Float[Array, "layers B Q width"],
    page_table: Int32[Array, "B P"],
    lengths: Int32[Array, "B"],
    counts: Int32[Array, "B"],
    path: Int32[Array, "B N"] | None = None,
    backend: Backend = "auto",
) -> Cache:
    """Writes each request's first `counts` entries after its `lengths` cached ones.

    With a `path`, they are the entries of its first nodes.
    """
    layers, batch, nodes, width = kv.shape
    index = jnp.arange(nodes if path is None else path.shape[1], dtype=jnp.int32)
    first_nodes = nodes * jnp.arange(batch, dtype=jnp.int32)[:, None]
    sources = first_nodes + (index if path is None else jnp.maximum(path, 0))
    columns, rows = jnp.divmod(lengths[:, None] + index, PAGE_SIZE)
    pages = jnp.take_along_axis(page_table, columns, 1, mode="clip")
    # The other entries aim past the last page and are dropped, never clamped onto live ones.
    pages = jnp.where(index < counts[:, None], pages, NO_PAGE)
    entries = kv.reshape(layers, -1, width)
    if fp8_rows.holds_fp8(cache[0]):
        entries = fp8_rows.pack(entries, fp8_rows.rank_of(cache[0], width))
    places = sources.ravel(), pages.ravel(), rows.ravel()
    return write_entries(cache, entries, *places, backend=backend)

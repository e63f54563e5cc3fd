"""A latent cache whose pages are spread over the devices.

A page's number alone says which device holds it, so page tables and their scheduler stay as they
are. MLA's cached keys carry their positions, so a device may attend to its pages as if they were a
whole, shorter context.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.cache import NO_PAGE, AttentionMetadata, Cache, Pages, Share
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels.attention.geometry import PAGE_SIZE, Geometry
from pallas_kernels.attention.mergeable import merge_and_project, partial_attention

_GOLDEN_RATIO = 0x9E3779B9  # its fraction, times 2**32
_COPIES = 4  # the queries and the partial results, each before and after its collective


def owners(pages: Int32[Array, "*shape"], shards: int) -> Int32[Array, "*shape"]:
    """Each run of `shards` pages gives every device one, starting from a device that varies.

    Requests that decode side by side take every n-th page. With a fixed start, all of a request's
    pages could then fall to one device.
    """
    run = (pages // shards).astype(jnp.uint32)
    fraction = (run * jnp.uint32(_GOLDEN_RATIO)) >> 16
    first = (fraction * shards) >> 16
    return (pages + first.astype(jnp.int32)) % shards


def own_pages(pages: Int32[Array, "*shape"], runtime: Runtime) -> Int32[Array, "*shape"]:
    """Where this device keeps each of the target's pages, or `NO_PAGE` if it does not."""
    if not runtime.splits_cache:
        return pages
    ours = (owners(pages, runtime.shards) == runtime.shard_index()) & (pages != NO_PAGE)
    return jnp.where(ours, pages // runtime.shards, NO_PAGE)


def on_this_device(metadata: AttentionMetadata, runtime: Runtime) -> AttentionMetadata:
    """Makes the metadata write only this device's pages, and adds its share of the keys."""
    if not runtime.splits_cache:
        return metadata
    if (riders := metadata.riders) is not None:
        riders = riders._replace(metadata=on_this_device(riders.metadata, runtime))
    page_table = own_pages(metadata.page_table, runtime)
    batch, columns = page_table.shape
    starts = jnp.arange(columns, dtype=jnp.int32) * PAGE_SIZE
    tokens = jnp.clip(metadata.lengths[:, None] - starts, 0, PAGE_SIZE)
    tokens = jnp.where(page_table == NO_PAGE, 0, tokens)
    # The order stays, so a page that is partly filled is still the last.
    places = jnp.where(tokens > 0, jnp.cumsum(tokens > 0, 1, jnp.int32) - 1, columns)
    rows = jnp.arange(batch)[:, None]
    packed = jnp.zeros_like(page_table).at[rows, places].set(page_table, mode="drop")
    # Every device has the new tokens' entries. For each query, just one may count them.
    queries = jnp.arange(metadata.visibility.shape[1], dtype=jnp.int32)
    ours = queries % runtime.shards == runtime.shard_index()
    visibility = jnp.tile(metadata.visibility & ours[:, None], (1, runtime.shards, 1))
    share = Share(packed, tokens.sum(1, dtype=jnp.int32), visibility)
    return metadata._replace(page_table=page_table, share=share, riders=riders)


def attend(
    q: Float[Array, "B Q heads width"],
    kv: Float[Array, "B Q+padding width"],
    pages: Pages,
    share: Share,
    value_up: Float[Array, "heads value kv_rank"],
    geometry: Geometry,
    runtime: Runtime,
) -> Float[Array, "B Q heads value"]:
    """Absorbed attention of this device's heads to every device's share, in two collectives."""
    batch, nodes, heads, _ = q.shape
    # Each device's queries stay together, so a single request's need no copy around a collective.
    queries = lax.collapse(runtime.all_gather(q).swapaxes(0, 1), 1, 3)
    part = partial_attention(
        queries,
        kv,
        pages,
        share.page_table,
        share.lengths,
        jnp.pad(share.visibility, [(0, 0), (0, 0), (0, kv.shape[1] - nodes)]),
        scale=geometry.scale,
        value_dim=geometry.value_dim,
        backend=runtime.kernel_backend,
    )
    parts = runtime.all_to_all(part.reshape(batch, runtime.shards, nodes, heads, -1).swapaxes(0, 1))
    return merge_and_project(parts, value_up, backend=runtime.kernel_backend)


def exchange_bytes(queries: int, geometry: Geometry, runtime: Runtime) -> int:
    """What `attend` holds at once, for so many queries of all heads."""
    if not runtime.splits_cache:
        return 0
    return _COPIES * queries * geometry.span * jnp.dtype(runtime.dtype).itemsize


def copy_page(
    cache: Cache, source: Int32[Array, ""], destination: Int32[Array, ""], runtime: Runtime
) -> Cache:
    """Copies a page of every layer, from whichever device holds it."""
    source = own_pages(source, runtime)
    destination = own_pages(destination, runtime)
    contents = jnp.stack([pages.at[source].get(mode="fill", fill_value=0) for pages in cache])
    layers = zip(cache, runtime.all_reduce(contents), strict=True)
    return tuple(pages.at[destination].set(page, mode="drop") for pages, page in layers)

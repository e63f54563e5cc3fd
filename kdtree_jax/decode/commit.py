"""Makes a pass permanent: appends tokens to the output, and entries to the caches."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from kdtree_jax.decode.state import Rows, Status
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import append
from kdtree_jax.layers.context_parallel import own_pages
from kdtree_jax.layers.sampler import Choice


def emit(
    rows: Rows, proposed: Choice, offered: Int32[Array, "B"]
) -> tuple[Rows, Int32[Array, "B"]]:
    """Appends up to `offered` proposed tokens to each row, and returns how many it took.

    The earliest of a stop token (taken), the row's limit and an invalid token (not taken)
    ends the row. A row that is offered nothing does not change.
    """
    width = proposed.tokens.shape[1]
    index = jnp.arange(width, dtype=jnp.int32)

    def first(condition: Bool[Array, "B N"]) -> Int32[Array, "B"]:
        return jnp.where(condition & (index < offered[:, None]), index, width).min(1)

    stop_at = first(jnp.take_along_axis(rows.stops, proposed.tokens, 1, mode="clip"))
    room = rows.output_limits - rows.output_lengths
    counts = jnp.stack([offered, room, stop_at + 1, first(~proposed.valid)]).min(0).clip(0)
    status = jnp.select(
        [offered == 0, stop_at < counts, counts == room, counts < offered],
        [rows.status, Status.STOP, Status.LENGTH, Status.NON_FINITE],
        Status.RUNNING,
    )
    ends = rows.prompt_lengths + rows.output_lengths
    columns = jnp.where(index < counts[:, None], ends[:, None] + index, rows.tokens.shape[1])
    places = jnp.arange(len(ends))[:, None], columns
    tokens = rows.tokens.at[places].set(proposed.tokens, mode="drop")
    if rows.logprobs is not None:
        rows = rows._replace(logprobs=rows.logprobs.at[places].set(proposed.logprobs, mode="drop"))
    rows = rows._replace(
        tokens=tokens, output_lengths=rows.output_lengths + counts, status=status.astype(jnp.int32)
    )
    return rows, counts


def extend_caches(
    weights: Weights,
    caches: Caches,
    rows: Rows,
    target_kv: Float[Array, "layers B Q width"],
    taps: Sequence[Float[Array, "B N hidden"]],
    counts: Int32[Array, "B"],
    path: Int32[Array, "B N"] | None = None,
) -> tuple[Caches, Rows]:
    """Caches the first `counts` of N consecutive tokens that the target has processed.

    In a tree, `path` says which of `target_kv`'s nodes they are.
    """
    runtime = weights.target.runtime
    place = own_pages(rows.page_table, runtime), rows.lengths, counts
    target = append(caches.target, target_kv, *place, path, runtime.kernel_backend)
    caches = caches._replace(target=target)
    caches = extend_drafter_cache(weights, caches, rows.page_table, rows.lengths, taps, counts)
    return caches, rows._replace(lengths=rows.lengths + counts)


def extend_drafter_cache(
    weights: Weights,
    caches: Caches,
    page_table: Int32[Array, "B P"],
    lengths: Int32[Array, "B"],
    taps: Sequence[Float[Array, "B N hidden"]],
    counts: Int32[Array, "B"],
) -> Caches:
    """`lengths` are from before these tokens. With no taps, there is nothing to write."""
    if weights.drafter is None or not taps:
        return caches
    positions = lengths[:, None] + jnp.arange(taps[0].shape[1], dtype=jnp.int32)
    kv = weights.drafter.context_kv(taps, positions)
    backend = weights.target.runtime.kernel_backend
    drafter = append(caches.drafter, jnp.stack(kv), page_table, lengths, counts, backend=backend)
    return caches._replace(drafter=drafter)

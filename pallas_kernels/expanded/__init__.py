"""MLA for a long prompt's prefill, on keys and values that are expanded for this one call.

An expanded head scores 192 columns and sums 128, where an absorbed one takes 576 and 512. The
expansion costs as much as a hundred queries, so it pays only for a context that many share.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Int32, Num

from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.expanded import mosaic, xla
from pallas_kernels.fp8 import rows as fp8_rows
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like

LEAST_TILES = 3  # that must share a context
_MAX_EXPANDED_VALUES = 2**29  # bounds the temporary memory; a longer context stays absorbed


class Prompt(NamedTuple):
    """The tiles of a pass that belong to one sequence."""

    pages: Int32[Array, "P"]
    length: Int32[Array, ""]  # with this pass's tokens
    starts: Int32[Array, "B"]  # each tile's first position, or -1 for the other tiles


def longest_prompt(
    page_table: Int32[Array, "B P"],
    starts: Int32[Array, "B"],
    counts: Int32[Array, "B"],
    values_a_token: int,
) -> Prompt:
    """It has no tiles if expanding it would not pay, or would take too much memory."""
    page_table = page_table[:, : _MAX_EXPANDED_VALUES // (values_a_token * PAGE_SIZE)]
    ends = jnp.where(counts > 0, starts + counts, 0)
    pages = page_table[ends.argmax()]
    unused = jnp.arange(len(pages)) * PAGE_SIZE >= ends[:, None]
    ours = ((page_table == pages) | unused).all(1) & (counts > 0) & (starts % PAGE_SIZE == 0)
    pays = (ours.sum() >= LEAST_TILES) & (ends.max() <= len(pages) * PAGE_SIZE)
    # XLA would hand a kernel the bare row in place, where it is not aligned.
    pages = jnp.where(unused.all(0), 0, pages)
    return Prompt(pages, jnp.where(pays, ends.max(), 0), jnp.where(pays & ours, starts, -1))


def why_unsupported(dtype: DTypeLike, tiles: int, sizes: tuple[int, int, int, int]) -> str | None:
    """`sizes` are the latent's, and a head's plain, rotary and value columns."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    if not current_card().wgmma:
        return "it needs Hopper's wgmma"
    if tiles % mosaic.WORKERS or sizes[0] not in mosaic.RANKS or sizes[1:] != mosaic.HEAD:
        return f"it takes pairs of tiles, a latent of {mosaic.RANKS} and heads of {mosaic.HEAD}"
    return None


@recordable
def expanded_attention(
    q: Float[Array, "B 64 H plain+rotary"],
    cache: Num[Array, "pages 64 row"],
    pages: Int[Array, "P"],
    length: Int[Array, ""],
    starts: Int[Array, "B"],
    key_up: Float[Array, "H rank plain"],
    value_up: Float[Array, "H value rank"],
    *,
    scale: float,
    backend: Backend = "auto",
) -> Float[Array, "B 64 H value"]:
    """Causal attention of a `Prompt`'s tiles, whose own entries must be in the cache already.

    Nothing past `length` has an effect. The results of the other tiles may hold anything.
    """
    check = Arguments("expanded_attention")
    q = check.array("q", q, f"B {PAGE_SIZE} H head_dim", *FLOATS)
    inputs = (
        q,
        check.array("cache", cache, f"pages {PAGE_SIZE} row", q.dtype, fp8_rows.DTYPE),
        check.integers("pages", pages, "P"),
        check.integers("length", length, ""),
        check.integers("starts", starts, "B"),
        check.array("key_up", key_up, "H rank plain", q.dtype),
        check.array("value_up", value_up, "H value rank", q.dtype),
    )
    _, rank, plain = key_up.shape
    rotary = cache.shape[-1] - (rank // 2 if fp8_rows.holds_fp8(cache) else rank)
    if q.shape[-1] != plain + rotary:
        raise ValueError(f"expanded_attention: q must have {plain} + {rotary} columns")
    unsupported = why_unsupported(q.dtype, len(q), (rank, plain, rotary, value_up.shape[1]))
    run: Callable[..., Array] = xla.attend
    if choose_backend("expanded_attention", backend, unsupported=unsupported) == "mosaic":
        run = partial(mosaic.attend, card=current_card())
    with jax.enable_x64(False):
        return varying_like(run(*inputs, scale=float(scale)), *inputs)

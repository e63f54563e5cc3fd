"""The last product of either half of a layer."""

import math

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.layouts import WARPS
from pallas_kernels.project import mosaic, xla
from pallas_kernels.recording import recordable
from pallas_kernels.thin.tiles import MAX_TOKENS, STEP, Tiles, choose_tiles, why_unsupported
from pallas_kernels.varying import varying_like
from pallas_kernels.wide import product as wide
from pallas_kernels.wide.tiles import choose_wide_tiles

_MOST_TOKENS_WITH_TERMS = 128
_GROUP = 16  # tokens in a block, if they are too many for one


@recordable
def project(
    x: Float[Array, "T inputs"],
    weight: Float[Array, "outputs inputs"],
    terms: Float[Array, "T k outputs"] | None = None,
    expert_ids: Int[Array, "T k"] | None = None,
    *,
    backend: Backend = "auto",
) -> Float[Array, "T outputs"]:
    """`x @ weight.T`, plus the `terms` whose expert id is not negative."""
    check = Arguments("project")
    x = check.array("x", x, "T inputs", *FLOATS)
    weight = check.array("weight", weight, "outputs inputs", x.dtype)
    if terms is not None:
        terms = check.array("terms", terms, "T k outputs", x.dtype)
        expert_ids = check.integers("expert_ids", expert_ids, "T k")
    inputs = x, weight, terms, expert_ids
    sizes = len(x), [len(weight)], x.shape[1], current_card()
    wide_tiles = choose_wide_tiles(*sizes) if terms is None else None
    most = MAX_TOKENS if terms is None else _MOST_TOKENS_WITH_TERMS
    unsupported = why_unsupported(x.dtype, [len(weight)], [x.shape[1]])
    if wide_tiles is None and len(x) > most:
        unsupported = f"it has no kernel for {len(x)} tokens at these sizes"
    with jax.enable_x64(False):
        if choose_backend("project", backend, unsupported=unsupported) == "xla":
            out = xla.project(*inputs)
        elif wide_tiles is not None:
            out, _ = wide.multiply(x, weight, None, out_dtype=x.dtype, tiles=wide_tiles)
        elif len(x) <= MAX_TOKENS:
            out = mosaic.project(*inputs, tiles=choose_tiles(*sizes), group=len(x))
        else:
            out = mosaic.project(*inputs, tiles=_group_tiles(weight), group=_GROUP)
        return varying_like(out, *jax.tree.leaves(inputs))


def _group_tiles(weight: Float[Array, "outputs inputs"]) -> Tiles:
    """Blocks with many rows, so that each reads long runs of the terms."""
    sharing = math.gcd(len(weight) // 16, WARPS)
    return Tiles(1, 1, sharing * math.gcd(weight.shape[1] // STEP, 2), sharing)

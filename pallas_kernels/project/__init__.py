"""The last product of either half of a layer."""

from collections.abc import Callable
from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend, choose_backend, current_card
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.project import mosaic, xla
from pallas_kernels.recording import recordable
from pallas_kernels.thin.tiles import choose_tiles, why_unsupported
from pallas_kernels.varying import varying_like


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
    unsupported = why_unsupported(x.dtype, len(x), [len(weight)], [x.shape[1]])
    run: Callable[..., Array] = xla.project
    if choose_backend("project", backend, unsupported=unsupported) == "mosaic":
        tiles = choose_tiles(len(x), [len(weight)], x.shape[1], current_card())
        run = partial(mosaic.project, tiles=tiles)
    with jax.enable_x64(False):
        return varying_like(run(*inputs), *jax.tree.leaves(inputs))

"""The residual stream, and the ops by which a layer's two blocks read it and add to it.

With few tokens, a layer is bound by the latency of its launches. So a block's norm is part of its
first product's kernel, and the addition of its result waits for the next block's first kernel.
"""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels.backends import Backend, may_use_mosaic
from pallas_kernels.norm_project import Projected, norm_project
from pallas_kernels.project import project
from pallas_kernels.thin import tiles as thin_tiles


class Stream(NamedTuple):
    """A row for each token, and the last block's result, which has not been added yet."""

    x: Float[Array, "T hidden"]
    update: Float[Array, "T hidden"] | None = None

    @classmethod
    def of(cls, states: Float[Array, "B Q hidden"]) -> "Stream":
        return cls(states.reshape(-1, states.shape[-1]))

    def total(self) -> Float[Array, "T hidden"]:
        return self.x if self.update is None else self.x + self.update

    def states(self, shape: tuple[int, ...]) -> Float[Array, "*shape hidden"]:
        return self.total().reshape(*shape, -1)


def fusing_backend(layer: Any) -> Backend:
    """The back end of a layer's norms and dense products: "auto" if the kernels take them all.

    It is never "mosaic", which would raise in prefill, where cuBLAS has the products.
    """
    runtime = layer.runtime
    shapes = [weight.shape for weight in jax.tree.leaves(layer) if weight.ndim == 2]
    unsupported = thin_tiles.why_unsupported(runtime.dtype, *zip(*shapes, strict=True))
    return "auto" if may_use_mosaic(runtime.kernel_backend, unsupported) else "xla"


def after_norm(norm: RMSNorm, stream: Stream, **options: Any) -> Projected:
    return norm_project(stream.x, norm.weight[...], eps=norm.eps, update=stream.update, **options)


def out_of_block(
    x: Float[Array, "T hidden"],
    results: Float[Array, "..."],
    projection: Linear,
    runtime: Runtime,
    backend: Backend,
) -> Stream:
    """Projects each token's results on this shard, and sums over the shards to make x's update."""
    partial = project(results.reshape(len(x), -1), projection.weight[...], backend=backend)
    return Stream(x, runtime.all_reduce(partial))

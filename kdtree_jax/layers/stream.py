"""The residual stream of the fused layers, and the steps that they share."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from kdtree_jax.layers.linear import RMSNorm
from pallas_kernels.backends import Backend
from pallas_kernels.norm_project import Projected, norm_project
from pallas_kernels.project import project

# Every block of that kernel reads all tokens. Beyond this, a norm and then cuBLAS are faster.
_MOST_TOKENS_INTO_ATTENTION = 32


class Stream(NamedTuple):
    """The residual stream, with an update that has not been added yet."""

    x: Float[Array, "B Q hidden"]
    update: Float[Array, "B Q hidden"] | None = None

    def total(self) -> Float[Array, "B Q hidden"]:
        return self.x if self.update is None else self.x + self.update


def after_norm(norm: RMSNorm, stream: Stream, **options: Any) -> Projected:
    """The stream is in rows, [T, hidden], here and below."""
    return norm_project(stream.x, norm.weight[...], eps=norm.eps, update=stream.update, **options)


def into_attention(
    norm: RMSNorm, stream: Stream, weight: Float[Array, "outputs hidden"], backend: Backend
) -> Projected:
    few = len(stream.x) <= _MOST_TOKENS_INTO_ATTENTION
    return after_norm(norm, stream, weight=weight, backend=backend if few else "xla")


def dense_feed_forward(layer: Any, stream: Stream) -> Stream:
    """The second half of a layer whose `mlp` is a `PreparedFeedForward`."""
    backend = layer.runtime.kernel_backend
    gate_up = layer.mlp.gate_up.weight[...]
    inputs = after_norm(layer.post_attention_layernorm, stream, gate_up=gate_up, backend=backend)
    partial = project(inputs.activations, layer.mlp.down_proj.weight[...], backend=backend)
    return Stream(inputs.stream, layer.runtime.all_reduce(partial))


def as_rows(x: Float[Array, "B Q ..."]) -> Float[Array, "T width"]:
    return x.reshape(x.shape[0] * x.shape[1], -1)

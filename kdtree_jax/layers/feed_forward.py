"""A target's SwiGLU block, whose gate and up become one product on a GPU."""

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import SwiGLU
from kdtree_jax.layers.prepare import JoinedLinear


class FeedForward(SwiGLU):
    def prepared(self, mesh: Mesh) -> "PreparedFeedForward":
        return PreparedFeedForward(self, mesh)


class PreparedFeedForward(nnx.Module):
    def __init__(self, source: FeedForward, mesh: Mesh) -> None:
        self.gate_up = JoinedLinear([source.gate_proj, source.up_proj], mesh)
        self.down_proj = source.down_proj

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        gate, up = self.gate_up(x)
        return self.down_proj(jax.nn.silu(gate) * up)

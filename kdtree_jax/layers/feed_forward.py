"""The SwiGLU block, whose gate and up become one product on a GPU."""

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from kdtree_jax.layers.linear import Linear
from kdtree_jax.layers.prepare import JoinedLinear


class FeedForward(nnx.Module):
    def __init__(self, hidden: int, width: int, dtype: str) -> None:
        self.gate_proj = Linear(hidden, width, dtype, ("ffn", None))
        self.up_proj = Linear(hidden, width, dtype, ("ffn", None))
        self.down_proj = Linear(width, hidden, dtype, (None, "ffn"))

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        """This shard's part of the sum. The caller all-reduces it."""
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))

    def prepared(self, mesh: Mesh) -> "PreparedFeedForward":
        return PreparedFeedForward(self, mesh)


class PreparedFeedForward(nnx.Module):
    def __init__(self, source: FeedForward, mesh: Mesh) -> None:
        self.gate_up = JoinedLinear([source.gate_proj, source.up_proj], mesh)
        self.down_proj = source.down_proj

    def __call__(self, x: Float[Array, "... hidden"]) -> Float[Array, "... hidden"]:
        gate, up = self.gate_up(x)
        return self.down_proj(jax.nn.silu(gate) * up)

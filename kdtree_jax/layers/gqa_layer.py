"""A layer of Llama, Qwen3 or a DFlash drafter: grouped-query attention, then a SwiGLU block."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.feed_forward import FeedForward
from kdtree_jax.layers.gqa import GQA
from kdtree_jax.layers.linear import RMSNorm

# (queries, the tokens' keys and values) -> the mixed values, and whatever else the model keeps.
type Attend[Kept] = Callable[
    [Float[Array, "B Q heads head_dim"], Float[Array, "B Q width"]],
    tuple[Float[Array, "B Q heads head_dim"], Kept],
]


class GQALayer(nnx.Module):
    def __init__(self, attention: GQA, hidden: int, ffn_width: int) -> None:
        self.runtime = attention.runtime
        eps = attention.config.norm_eps
        dtype = self.runtime.dtype
        self.input_layernorm = RMSNorm(hidden, eps, dtype)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(hidden, eps, dtype)
        self.mlp = FeedForward(hidden, ffn_width, dtype)

    def __call__[Kept](
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"], attend: Attend[Kept]
    ) -> tuple[Float[Array, "B Q hidden"], Kept]:
        attention = self.self_attn
        projected = attention.project(self.input_layernorm(x))
        mixed, kept = attend(*attention.attention_inputs(projected, positions))
        x += self.runtime.all_reduce(attention.output(mixed))
        x += self.runtime.all_reduce(self.mlp(self.post_attention_layernorm(x)))
        return x, kept

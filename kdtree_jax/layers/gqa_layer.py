"""A layer of Llama, Qwen3 or a DFlash drafter: grouped-query attention, then a SwiGLU block."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.feed_forward import FeedForward
from kdtree_jax.layers.gqa import GQA
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.stream import Stream, fusing_backend, out_of_block
from pallas_kernels.backends import Backend

# The largest that the kernels were tuned on: gate and up of Kimi's dense layer, on one GPU of
# eight. A larger product is bound by bandwidth, so a launch less gains little over cuBLAS.
_LARGEST_MATRIX = 4608 * 7168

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
        self.mlp = FeedForward(hidden, ffn_width, self.runtime)

    def __call__[Kept](
        self, stream: Stream, positions: Int32[Array, "B Q"], attend: Attend[Kept]
    ) -> tuple[Stream, Kept]:
        attention = self.self_attn
        backend = self.backend()
        x, q, kv = attention.attention_inputs(self.input_layernorm, stream, positions, backend)
        mixed, kept = attend(q, kv)
        stream = out_of_block(x, mixed, attention.o_proj, self.runtime, backend)
        return self.mlp(self.post_attention_layernorm, stream, backend), kept

    def backend(self) -> Backend:
        tuned = max(weight.size for weight in jax.tree.leaves(self)) <= _LARGEST_MATRIX
        return fusing_backend(self) if tuned else "xla"

"""The DFlash2 drafter: DFlash, with short convolutions along the block, and a selector that ranks
each position's few best tokens again, given the token before."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.dflash import DFlash, Noise
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dflash_variants import architectures, holder_of, is_set
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.gqa import GQA
from kdtree_jax.layers.gqa_layer import Attend, GQALayer
from kdtree_jax.layers.linear import Linear
from kdtree_jax.layers.parameter import declare
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream
from kdtree_jax.targets.protocol import Target
from pallas_kernels.matmul import contract, matmul, matmul_blocks
from pallas_kernels.trees import PAD

_DEFAULTS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}

Rows = Float[Array, "T hidden"]  # whole blocks, one after another


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    conv_kernel_size: int
    conv_group_size: int  # channels that share the part of a kernel that depends on the input
    selector_rank: int
    selector_top_k: int  # candidates at each position

    @classmethod
    def describes(cls, config: Fields) -> bool:
        is_named = config.values.get("speculators_model_type") == "dflash2"
        has_parts = is_set("conv_kernel_size", config) or is_set("selector_rank", config)
        return is_named or has_parts or "DFlash2" in architectures(config)

    @classmethod
    def own_fields(cls, config: Fields) -> dict[str, Any]:
        if is_set("markov_rank", config):
            problem = "is set, and a DFlash2 drafter with a Markov head is not supported"
            raise holder_of("markov_rank", config).error("markov_rank", problem)
        return {key: holder_of(key, config).integer(key, usual) for key, usual in _DEFAULTS.items()}

    def __post_init__(self) -> None:
        if self.has_own_head:
            raise UserError(
                f"a DFlash2 drafter needs the whole vocabulary, but its draft_vocab_size is "
                f"{self.draft_vocab_size} of {self.vocab_size}"
            )
        if self.hidden_size % self.conv_group_size:
            raise UserError(
                f"the drafter's conv_group_size ({self.conv_group_size}) must divide its "
                f"hidden_size ({self.hidden_size})"
            )


class Convolutions(nnx.Module):
    """Two causal convolutions along a block, one before a sublayer and one after it."""

    def __init__(self, config: DFlash2Config, dtype: str) -> None:
        self.config = config
        hidden, taps = config.hidden_size, config.conv_kernel_size
        self.base_kernel = declare((2, taps, hidden), dtype, (None, None, None))
        self.kernel_projection = Linear(hidden, 2 * taps * hidden // config.conv_group_size, dtype)

    def around(self, x: Rows) -> tuple[Rows, Callable[[Rows], Rows]]:
        """The sublayer's input, and the function for its output. `x` decides both kernels."""
        config = self.config
        block = config.block_size
        by_group = self.kernel_projection(x).reshape(
            -1, block, 2, config.conv_kernel_size, x.shape[1] // config.conv_group_size
        )
        kernels = self.base_kernel[...] + by_group.repeat(config.conv_group_size, -1)

        def convolve(side: int, rows: Rows) -> Rows:
            blocks = rows.reshape(-1, block, rows.shape[1])
            total = jnp.zeros_like(blocks)
            for back in range(config.conv_kernel_size):
                earlier = jnp.pad(blocks, ((0, 0), (back, 0), (0, 0)))[:, :block]
                total += kernels[:, :, side, back] * earlier
            return total.reshape(rows.shape)

        return convolve(0, x), lambda output: convolve(1, output)


class ConvolvedLayer(GQALayer):
    """A convolution parts each norm from its product, so the kernels that fuse those are no use."""

    def __init__(self, attention: GQA, config: DFlash2Config) -> None:
        super().__init__(attention, config.hidden_size, config.ffn_width)
        self.attention_conv = Convolutions(config, self.runtime.dtype)
        self.mlp_conv = Convolutions(config, self.runtime.dtype)

    def __call__[Kept](
        self, stream: Stream, positions: Int32[Array, "B Q"], attend: Attend[Kept]
    ) -> tuple[Stream, Kept]:
        attention = self.self_attn
        x = stream.total()
        inputs, finish = self.attention_conv.around(self.input_layernorm(x))
        inputs = inputs.reshape(*positions.shape, -1)
        mixed, kept = attend(attention.queries(inputs, positions), attention.kv(inputs, positions))
        x += finish(self.runtime.all_reduce(attention.o_proj(mixed.reshape(len(x), -1))))

        inputs, finish = self.mlp_conv.around(self.post_attention_layernorm(x))
        gate, up = jnp.split(matmul_blocks(inputs, self.mlp.gate_and_up()), 2, -1)
        update = self.runtime.all_reduce(self.mlp.down_proj(jax.nn.silu(gate) * up))
        return Stream(x, finish(update)), kept


class CandidateSelector(nnx.Module):
    """Every device has the codebooks whole, so it needs no collective."""

    def __init__(self, config: DFlash2Config, dtype: str) -> None:
        shape = config.vocab_size, config.selector_rank
        self.predecessor_codebook = declare(shape, dtype, (None, None))
        self.successor_codebook = declare(shape, dtype, (None, None))
        self.hidden_projection = Linear(config.hidden_size, config.selector_rank, dtype)

    def queries(
        self, states: Float[Array, "... hidden"], previous: Int32[Array, "..."]
    ) -> Float[Array, "... rank"]:
        """A token's bias is the product of this with its successor code."""
        codes = jnp.take(self.predecessor_codebook[...], previous, 0, mode="clip")
        return codes * self.hidden_projection(states)


class DFlash2(DFlash):
    config: DFlash2Config

    def __init__(self, config: DFlash2Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.candidate_selector = CandidateSelector(config, runtime.dtype)

    def make_layer(self, attention: GQA) -> GQALayer:
        return ConvolvedLayer(attention, self.config)

    def rank(
        self,
        target: Target,
        states: Float[Array, "B D hidden"],
        anchors: Int32[Array, "B"],
        topk: int,
        noise: Noise,
    ) -> Proposal:
        """Scores each position's candidates after each of the last position's, all at once.

        The selector knows only the best tokens without `noise`, so that is left out.
        """
        selector = self.candidate_selector
        base, ids = self.top_tokens(self.draft_logits(target, states), self.config.selector_top_k)
        batch, depth, count = ids.shape
        roots = jnp.broadcast_to(anchors[:, None, None], (batch, 1, count))
        queries = selector.queries(states[:, :, None], jnp.concatenate([roots, ids[:, :-1]], 1))
        successors = jnp.take(selector.successor_codebook[...], ids, 0, mode="clip")
        scores = base[:, :, None] + contract("bdpr,bdcr->bdpc", queries, successors, jnp.float32)

        log_probs, order = lax.top_k(jax.nn.log_softmax(scores), min(topk, count))
        token_ids = jnp.take_along_axis(ids[:, :, None], order, -1)
        position = lax.iota(jnp.int32, depth)[:, None, None]
        child_rows = jnp.where(position + 1 < depth, 1 + position * count + order, PAD)
        # The first position's rows all follow the root, so one of them is enough.
        tables = log_probs, token_ids, child_rows
        return Proposal(
            *(each.reshape(batch, depth * count, -1)[:, count - 1 :] for each in tables)
        )

    def logits_after(
        self,
        target: Target,
        states: Float[Array, "*shape hidden"],
        previous: Int32[Array, "*shape"],
    ) -> tuple[Float32[Array, "*shape vocab"], ...]:
        selector = self.candidate_selector
        base = self.draft_logits(target, states)
        bias = matmul(
            selector.queries(states, previous), selector.successor_codebook[...], jnp.float32
        )
        count = min(self.config.selector_top_k, self.config.vocab_size)
        lowest = lax.top_k(lax.stop_gradient(base), count)[0][..., -1:]
        return base, jnp.where(base >= lowest, base + bias, -jnp.inf)

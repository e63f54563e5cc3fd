"""The DFlash drafter: one pass over the last token and a block of masks scores every position."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dflash_variants import is_ignored_tensor
from kdtree_jax.layers.cache import AttentionMetadata, Cache, CacheLayout
from kdtree_jax.layers.embed_head import top_log_probs
from kdtree_jax.layers.gqa import GQA
from kdtree_jax.layers.gqa_layer import GQALayer
from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream
from kdtree_jax.targets.protocol import Target
from pallas_kernels.attention import grouped_attention
from pallas_kernels.top_logits import top_logits_backend

# (layer index, queries, the block's keys and values) -> mixed values. Training has no paged cache.
Attend = Callable[
    [int, Float[Array, "B Q heads head_dim"], Float[Array, "B Q width"]],
    Float[Array, "B Q heads head_dim"],
]


class DFlash(nnx.Module):
    """It has no embedding or head of its own, and borrows the target's."""

    def __init__(self, config: DFlashConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.depth = config.block_size - 1
        self.tap_ids = config.tap_ids
        hidden = config.hidden_size
        eps = config.attention.norm_eps
        dtype = runtime.dtype
        self.fc = Linear(len(config.tap_ids) * hidden, hidden, dtype, (None, "taps"))
        self.hidden_norm = RMSNorm(hidden, eps, dtype)
        attention = partial(GQA, hidden, config.attention, runtime, reads_context=True)
        self.layers = nnx.List(
            GQALayer(attention(), hidden, config.ffn_width) for _ in config.layers
        )
        self.norm = RMSNorm(hidden, eps, dtype)

    def context_kv(
        self, taps: Sequence[Float[Array, "B N hidden"]], positions: Int32[Array, "B N"]
    ) -> tuple[Float[Array, "B N width"], ...]:
        share = self.fc.weight.shape[1]
        start = self.runtime.shard_index() * share
        ours = lax.dynamic_slice_in_dim(jnp.concatenate(taps, -1), start, share, -1)
        context = self.hidden_norm(self.runtime.all_reduce(self.fc(ours)))
        # Every layer reads the same context, and it skips their input norms.
        return tuple(layer.self_attn.kv(context, positions) for layer in self.layers)

    def propose(
        self,
        target: Target,
        cache: Cache,
        page_table: Int32[Array, "B P"],
        tokens: Int32[Array, "B max_model_len"],
        lengths: Int32[Array, "B"],
        topk: int,
    ) -> tuple[Float32[Array, "B D K"], Int32[Array, "B D K"]]:
        metadata = AttentionMetadata.of_sequence(page_table, lengths, self.config.block_size)

        def attend(index: int, q: Array, kv: Array) -> Array:
            window, causal = self.config.layers[index]
            visibility = metadata.visibility if causal else jnp.ones_like(metadata.visibility)
            context = cache[index], page_table, lengths, visibility, metadata.depths
            backend = self.runtime.kernel_backend
            return grouped_attention(q, kv, *context, window=window, backend=backend)

        block = self.block_ids(jnp.take_along_axis(tokens, lengths[:, None], 1)[:, 0])
        hidden = self.denoise(target.embed(block), metadata.positions, attend)
        return top_log_probs(self.draft_logits(target, hidden), topk, self.runtime)

    def draft_logits(
        self, target: Target, hidden: Float[Array, "*shape block hidden"]
    ) -> Float32[Array, "*shape D vocab_shard"]:
        # Slot j predicts its own position, of which slot 0's is known already, or else the next.
        slots = hidden[..., :-1, :] if self.config.predicts_next else hidden[..., 1:, :]
        return target.logits(slots) * self.config.logit_scale

    def block_ids(self, anchors: Int32[Array, "*shape"]) -> Int32[Array, "*shape block"]:
        is_anchor = jnp.arange(self.config.block_size) == 0
        return jnp.where(is_anchor, anchors[..., None], self.config.mask_token_id)

    def denoise(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"], attend: Attend
    ) -> Float[Array, "B Q hidden"]:
        def scaled(index: int, q: Array, kv: Array) -> tuple[Array, None]:
            # Attention is linear in the values, so scaling its result scales every value.
            return attend(index, q, kv) * self.config.value_scale, None

        stream = Stream.of(x)
        for index, layer in enumerate(self.layers):
            stream, _ = layer(stream, positions, partial(scaled, index))
        return self.norm(stream.states(positions.shape))

    def cache_layout(self) -> CacheLayout:
        return self.config.attention.cache_layout(len(self.config.layers), self.runtime)

    def kernel_backends(self) -> dict[str, str]:
        attention = self.config.attention.kernel_backend("grouped_attention", self.runtime)
        return attention | {"top_logits": top_logits_backend(self.runtime.kernel_backend)}

    def tensor_name(self, weight_name: str) -> str:
        return weight_name

    def ignores_tensor(self, bare_name: str) -> bool:
        return is_ignored_tensor(bare_name)

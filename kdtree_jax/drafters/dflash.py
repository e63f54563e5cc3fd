"""The DFlash drafter: one pass over the last token and a block of masks scores every position."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dflash_variants import is_ignored_tensor
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.layers.cache import AttentionMetadata, Cache, CacheLayout
from kdtree_jax.layers.embed_head import Head, top_log_probs
from kdtree_jax.layers.gqa import GQA
from kdtree_jax.layers.gqa_layer import GQALayer
from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.parameter import declare
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.sampler import Sampler, logit_noise
from kdtree_jax.layers.stream import Stream
from kdtree_jax.targets.protocol import Target
from pallas_kernels.attention import grouped_attention
from pallas_kernels.top_logits import top_logits_backend
from pallas_kernels.trees import PAD

# (layer index, queries, the block's keys and values) -> mixed values. Training has no paged cache.
Attend = Callable[
    [int, Float[Array, "B Q heads head_dim"], Float[Array, "B Q width"]],
    Float[Array, "B Q heads head_dim"],
]
Noise = Float32[Array, "B D vocab_shard"] | float
# The whole noise would lift unlikely tokens that top-p then removes. See docs/drafters.md.
_NOISE_SHARE = 0.7


class DFlash(nnx.Module):
    """It borrows the target's embedding, and its head too unless it drafts from fewer tokens.

    Its relatives share this backbone, and differ in how they rank tokens.
    """

    def __init__(self, config: DFlashConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.depth = config.depth
        self.tap_ids = config.tap_ids
        hidden = config.hidden_size
        eps = config.attention.norm_eps
        dtype = runtime.dtype
        self.fc = Linear(len(config.tap_ids) * hidden, hidden, dtype, (None, "taps"))
        self.hidden_norm = RMSNorm(hidden, eps, dtype)
        attention = partial(GQA, hidden, config.attention, runtime, reads_context=True)
        self.layers = nnx.List(self.make_layer(attention()) for _ in config.layers)
        self.norm = RMSNorm(hidden, eps, dtype)
        if config.has_own_head:
            self.lm_head = Head(config.draft_vocab_size, hidden, runtime)
            self.d2t = declare((config.draft_vocab_size,), jnp.int32, (None,), "token_offsets")

    def make_layer(self, attention: GQA) -> GQALayer:
        return GQALayer(attention, self.config.hidden_size, self.config.ffn_width)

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
        sampler: Sampler | None = None,
    ) -> Proposal:
        metadata = AttentionMetadata.of_sequence(page_table, lengths, self.config.block_size)

        def attend(index: int, q: Array, kv: Array) -> Array:
            window, causal = self.config.layers[index]
            visibility = metadata.visibility if causal else jnp.ones_like(metadata.visibility)
            depths = metadata.depths
            if window is not None and self.config.window_before_block:
                # Every slot then sees what slot 0 does: itself, and a whole window before it.
                window, depths = window + 1, jnp.zeros_like(depths)
            context = cache[index], page_table, lengths, visibility, depths
            backend = self.runtime.kernel_backend
            return grouped_attention(q, kv, *context, window=window, backend=backend)

        anchors = jnp.take_along_axis(tokens, lengths[:, None], 1)[:, 0]
        hidden = self.denoise(target.embed(self.block_ids(anchors)), metadata.positions, attend)
        noise = 0.0 if sampler is None else self.coming_noise(sampler, lengths)
        return self.rank(target, self.draft_states(hidden), anchors, topk, noise)

    def coming_noise(
        self, sampler: Sampler, lengths: Int32[Array, "B"]
    ) -> Float32[Array, "B D vocab_shard"]:
        """The sampler's noise is known in advance, and the drafts are ranked with it added."""
        size = -(-self.config.draft_vocab_size // self.runtime.shards)
        draft_ids = self.runtime.shard_index() * size + lax.iota(jnp.int32, size)
        positions = lengths[:, None] + 1 + lax.iota(jnp.int32, self.depth)
        return _NOISE_SHARE * logit_noise(sampler, positions, self.target_ids(draft_ids))

    def rank(
        self,
        target: Target,
        states: Float[Array, "B D hidden"],
        anchors: Int32[Array, "B"],
        topk: int,
        noise: Noise,
    ) -> Proposal:
        return Proposal(*self.top_tokens(self.draft_logits(target, states) + noise, topk))

    def logits_after(
        self,
        target: Target,
        states: Float[Array, "*shape hidden"],
        previous: Int32[Array, "*shape"],
    ) -> tuple[Float32[Array, "*shape vocab"], ...]:
        """For training, on one shard: each stage's logits, given the token before each position.

        Drafts are chosen by the last stage's. A token that a stage cannot choose has -inf.
        """
        return (self.draft_logits(target, states),)

    def draft_states(
        self, hidden: Float[Array, "*shape block hidden"]
    ) -> Float[Array, "*shape D hidden"]:
        # Slot j predicts its own position, of which slot 0's is known already, or else the next.
        first = 0 if self.config.predicts_next else 1
        return hidden[..., first : first + self.depth, :]

    def draft_logits(
        self, target: Target, states: Float[Array, "*shape hidden"]
    ) -> Float32[Array, "*shape vocab_shard"]:
        """Over the draft vocabulary."""
        head = self.lm_head if self.config.has_own_head else target.logits
        return head(states) * self.config.logit_scale

    def top_tokens(
        self, logits: Float32[Array, "*rows vocab_shard"], topk: int
    ) -> tuple[Float32[Array, "*rows K"], Int32[Array, "*rows K"]]:
        """Log-probabilities and the target's ids."""
        topk = min(topk, self.config.draft_vocab_size)
        log_probs, draft_ids = top_log_probs(logits, topk, self.runtime)
        if not self.config.has_own_head:
            return log_probs, draft_ids
        ids = self.target_ids(draft_ids)
        exists = (ids >= 0) & (ids < self.config.vocab_size)  # a damaged d2t must cost only speed
        return jnp.where(exists, log_probs, -jnp.inf), jnp.where(exists, ids, PAD)

    def target_ids(self, draft_ids: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        if not self.config.has_own_head:
            return draft_ids
        return draft_ids + jnp.take(self.d2t[...], draft_ids, mode="clip")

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
        return is_ignored_tensor(bare_name, has_own_head=self.config.has_own_head)

"""Kimi K2.6: a text model with the DeepSeek V3 architecture, and a vision tower."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt8

from kdtree_jax.fields import Fields
from kdtree_jax.layers import context_parallel, int4
from kdtree_jax.layers.cache import AttentionMetadata, Cache, CacheLayout, Pages
from kdtree_jax.layers.embed_head import Embedding, Head
from kdtree_jax.layers.feed_forward import FeedForward
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.mla import MLA, MLAConfig
from kdtree_jax.layers.moe import MoE, MoEConfig
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream, fusing_backend
from kdtree_jax.layers.vision import VISION_PREFIXES, Projector, VisionTower
from kdtree_jax.layers.vision_config import VisionConfig
from kdtree_jax.targets.protocol import TargetPass
from pallas_kernels.attention import attention_backend
from pallas_kernels.experts import routed_experts_backend
from pallas_kernels.route import route_backend

# [EOS] and <|im_end|>. Kimi ends a turn with either, and each release's config names only one.
_KIMI_STOP_IDS = {163585, 163586}


@dataclass(frozen=True)
class KimiConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    dense_layers: int
    dense_width: int
    norm_eps: float
    max_positions: int
    stop_token_ids: tuple[int, ...]
    attention: MLAConfig
    moe: MoEConfig
    tied_embeddings: bool
    tensor_prefix: str
    prediction_layers: int  # multi-token prediction layers after the last real one; unused
    vision: VisionConfig | None = None

    @classmethod
    def from_config(cls, config: Fields) -> "KimiConfig":
        nested = "text_config" in config
        text = config.section("text_config") if nested else config
        text.only("hidden_act", "silu")
        stop_ids = {*config.integers("eos_token_id", ()), *text.integers("eos_token_id", ())}
        if stop_ids & _KIMI_STOP_IDS:
            stop_ids |= _KIMI_STOP_IDS
        packed = int4.uses_int4(config) | int4.uses_int4(text)
        return cls(
            vocab_size=text.integer("vocab_size"),
            hidden_size=text.integer("hidden_size"),
            num_layers=text.integer("num_hidden_layers"),
            dense_layers=text.integer("first_k_dense_replace", low=0),
            dense_width=text.integer("intermediate_size"),
            norm_eps=text.number("rms_norm_eps"),
            max_positions=text.integer("max_position_embeddings", low=2),
            stop_token_ids=tuple(sorted(stop_ids)),
            attention=MLAConfig.from_config(text),
            moe=MoEConfig.from_config(text, packed=packed),
            tied_embeddings=text.boolean("tie_word_embeddings", False),
            tensor_prefix="language_model." if nested else "",
            prediction_layers=text.integer("num_nextn_predict_layers", 0, low=0),
            vision=VisionConfig.from_config(config),
        )

    @property
    def expert_share(self) -> float:
        return self.moe.experts_per_token / self.moe.experts

    @property
    def has_latent_cache(self) -> bool:
        return True

    def split_sizes(self) -> dict[str, int]:
        group = int4.GROUP if self.moe.packed else 1
        return {
            "num_attention_heads": self.attention.heads,
            "intermediate_size": self.dense_width,
            f"moe_intermediate_size in groups of {group}": self.moe.width // group,
        }

    def build(self, runtime: Runtime) -> "Kimi":
        return Kimi(self, runtime)


class KimiLayer(nnx.Module):
    def __init__(self, config: KimiConfig, runtime: Runtime, *, dense: bool) -> None:
        self.runtime = runtime
        hidden = config.hidden_size
        dtype = runtime.dtype
        self.input_layernorm = RMSNorm(hidden, config.norm_eps, dtype)
        self.self_attn = MLA(hidden, config.attention, runtime)
        self.post_attention_layernorm = RMSNorm(hidden, config.norm_eps, dtype)
        self.mlp = (
            FeedForward(hidden, config.dense_width, runtime)
            if dense
            else MoE(hidden, config.moe, runtime)
        )

    @jax.jit  # so that equal layers are traced and lowered once
    def __call__(
        self, stream: Stream, live: Bool[Array, "T"], pages: Pages, metadata: AttentionMetadata
    ) -> tuple[Stream, Float[Array, "B Q width"], Pages]:
        """Returns the stream, the tokens' cache entries and the pages."""
        backend = fusing_backend(self)
        stream, kv, pages = self.self_attn(self.input_layernorm, stream, pages, metadata, backend)
        if isinstance(self.mlp, MoE):
            stream, _ = self.mlp(self.post_attention_layernorm, stream, live, backend)
        else:
            stream = self.mlp(self.post_attention_layernorm, stream, backend)
        return stream, kv, pages


class Kimi(nnx.Module):
    def __init__(self, config: KimiConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, runtime)
        self.layers = nnx.List(
            KimiLayer(config, runtime, dense=index < config.dense_layers)
            for index in range(config.num_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, runtime.dtype)
        self.lm_head = Head(config.vocab_size, config.hidden_size, runtime)
        if config.vision is not None:
            self.vision_tower = VisionTower(config.vision, runtime)
            self.mm_projector = Projector(config.vision, config.hidden_size, runtime.dtype)

    def __call__(
        self,
        token_ids: Int32[Array, "B Q"],
        cache: Cache,
        metadata: AttentionMetadata,
        tap_ids: Sequence[int] = (),
        embeddings: Float[Array, "B Q hidden"] | None = None,
    ) -> TargetPass:
        stream = Stream.of(self.embed(token_ids) if embeddings is None else embeddings)
        live = token_ids.ravel() >= 0
        metadata = context_parallel.on_this_device(metadata, self.runtime)
        outputs = []
        kv = []
        written = []
        for layer, pages in zip(self.layers, cache, strict=True):
            stream, layer_kv, pages = layer(stream, live, pages, metadata)
            outputs.append(stream)
            kv.append(layer_kv)
            written.append(pages)
        taps = tuple(outputs[index].states(token_ids.shape) for index in tap_ids)
        hidden = self.norm(stream.states(token_ids.shape))
        return TargetPass(hidden, taps, tuple(kv), tuple(written))

    def embed(self, token_ids: Int32[Array, "*shape"]) -> Float[Array, "*shape hidden"]:
        return self.embed_tokens(token_ids)

    def embed_image(
        self, pixels: UInt8[Array, "tokens bytes"], grid: Int32[Array, "2"]
    ) -> Float[Array, "tokens hidden"]:
        return self.mm_projector(self.vision_tower(pixels, grid))

    def without_vision(self) -> "Kimi":
        if self.config.vision is None:
            return self
        text = copy.copy(self)
        text.config = replace(self.config, vision=None)
        del text.vision_tower, text.mm_projector
        return text

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]:
        return self.lm_head(hidden)

    def cache_layout(self) -> CacheLayout:
        attention = self.config.attention
        runtime = self.runtime
        return CacheLayout(
            self.config.num_layers,
            attention.geometry.span,
            runtime.dtype,
            splits_pages=runtime.splits_cache,
            fp8_rank=attention.kv_rank if runtime.fp8_cache else None,
        )

    def attention_workspace(self, tokens: int) -> int:
        attention = self.config.attention
        return context_parallel.exchange_bytes(
            tokens * attention.heads, attention.geometry, self.runtime
        )

    def expands_prompts(self) -> bool:
        return self.config.attention.can_expand(self.runtime)

    def kernel_backends(self) -> dict[str, str]:
        op = "verify_attention"
        config = self.config
        runtime = self.runtime
        wanted = (runtime.kernel_backend, runtime.dtype)
        shard_width = config.moe.width // runtime.shards
        return {
            op: attention_backend(op, *wanted, config.attention.geometry, runtime.fp8_cache),
            "route": route_backend(runtime.kernel_backend),
            "routed_experts": routed_experts_backend(
                *wanted, config.hidden_size, shard_width, packed=config.moe.packed
            ),
        }

    def tensor_name(self, weight_name: str) -> str:
        if weight_name.startswith(VISION_PREFIXES):
            return weight_name
        inner = "" if weight_name.startswith("lm_head.") else "model."
        return self.config.tensor_prefix + inner + weight_name

    def ignores_tensor(self, bare_name: str) -> bool:
        if bare_name.startswith(VISION_PREFIXES):
            return self.config.vision is None
        layer = re.match(r"layers\.(\d+)\.", bare_name)
        past_last = int(layer[1]) - self.config.num_layers if layer else -1
        return 0 <= past_last < self.config.prediction_layers

    def ties_head(self) -> bool:
        return self.config.tied_embeddings

    def untied(self) -> "Kimi":
        return self  # its head is a weight of its own either way

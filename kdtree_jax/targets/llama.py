"""Llama and Qwen3: grouped-query attention and a SwiGLU block in every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from flax import nnx
from jaxtyping import Array, Float, Float32, Int32, UInt8

from kdtree_jax.fields import Fields
from kdtree_jax.layers.cache import AttentionMetadata, Cache, CacheLayout, Pages
from kdtree_jax.layers.embed_head import Embedding, Head
from kdtree_jax.layers.gqa import GQA, GQAConfig
from kdtree_jax.layers.gqa_layer import GQALayer
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream
from kdtree_jax.targets.protocol import TargetPass
from pallas_kernels.attention import grouped_attention

# What transformers assumes where a config is silent. Early Llama configs rely on it.
_DEFAULT_ROPE_THETA = 10_000
_QWEN3_HEAD_DIM = 128


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    ffn_width: int
    max_positions: int
    stop_token_ids: tuple[int, ...]
    attention: GQAConfig
    tied_embeddings: bool

    @classmethod
    def from_config(cls, config: Fields) -> "LlamaConfig":
        _refuse_unimplemented(config)
        qwen3 = config.string("model_type") == "qwen3"
        hidden = config.integer("hidden_size")
        heads = config.integer("num_attention_heads")
        return cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden,
            num_layers=config.integer("num_hidden_layers"),
            ffn_width=config.integer("intermediate_size"),
            max_positions=config.integer("max_position_embeddings", low=2),
            stop_token_ids=config.integers("eos_token_id", ()),
            attention=GQAConfig.from_config(
                config,
                head_dim=config.integer("head_dim", _QWEN3_HEAD_DIM if qwen3 else hidden // heads),
                qk_norm=qwen3,
                default_theta=_DEFAULT_ROPE_THETA,
            ),
            tied_embeddings=config.boolean("tie_word_embeddings", False),
        )

    @property
    def expert_share(self) -> float:
        return 0.0

    @property
    def has_latent_cache(self) -> bool:
        return False

    @property
    def vision(self) -> None:
        return None

    def split_sizes(self) -> dict[str, int]:
        return {
            "num_attention_heads": self.attention.heads,
            "intermediate_size": self.ffn_width,
        }

    def build(self, runtime: Runtime) -> "Llama":
        return Llama(self, runtime)


def _refuse_unimplemented(config: Fields) -> None:
    model_type = config.string("model_type")
    # Drafters, classifiers and models with their own code carry these model types too.
    wanted = f"{model_type.capitalize()}ForCausalLM"
    names = config.strings("architectures", ())
    # FSDP renames the class that it shards, and transformers saves that name.
    if names and wanted.lower() not in (name.removeprefix("FSDP").lower() for name in names):
        raise config.error("architectures", f"names {names[0]}, and only {wanted} is supported")
    if (quantization := config.section("quantization_config", {})).values:
        method = quantization.string("quant_method", "quantized")
        problem = f"describes {method} weights; a {model_type} model must be unquantized"
        raise config.error("quantization_config", problem)
    config.only("hidden_act", "silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window"):
        config.only(key, False)
    config.only("is_causal", True)
    if model_type == "llama":  # Qwen3's has no effect without use_sliding_window
        config.only("sliding_window", None)
    if others := set(config.strings("layer_types", ())) - {"full_attention"}:
        problem = f"has {min(others)}, and only full_attention is supported"
        raise config.error("layer_types", problem)


class Llama(nnx.Module):
    def __init__(self, config: LlamaConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, runtime)
        hidden = config.hidden_size
        self.layers = nnx.List(
            GQALayer(GQA(hidden, config.attention, runtime), hidden, config.ffn_width)
            for _ in range(config.num_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.attention.norm_eps, runtime.dtype)
        if not config.tied_embeddings:
            self.lm_head = Head(config.vocab_size, config.hidden_size, runtime)

    def __call__(
        self,
        token_ids: Int32[Array, "B Q"],
        cache: Cache,
        metadata: AttentionMetadata,
        tap_ids: Sequence[int] = (),
        embeddings: Float[Array, "B Q hidden"] | None = None,
    ) -> TargetPass:
        stream = Stream.of(self.embed(token_ids) if embeddings is None else embeddings)
        outputs = []
        kv = []
        written = []
        for layer, pages in zip(self.layers, cache, strict=True):
            attend = partial(self._attend, pages, metadata)
            stream, (layer_kv, pages) = layer(stream, metadata.positions, attend)
            outputs.append(stream)
            kv.append(layer_kv)
            written.append(pages)
        taps = tuple(outputs[index].states(token_ids.shape) for index in tap_ids)
        hidden = self.norm(stream.states(token_ids.shape))
        return TargetPass(hidden, taps, tuple(kv), tuple(written))

    def _attend(
        self,
        pages: Pages,
        metadata: AttentionMetadata,
        q: Float[Array, "B Q heads head_dim"],
        kv: Float[Array, "B Q width"],
    ) -> tuple[Float[Array, "B Q heads head_dim"], tuple[Float[Array, "B Q width"], Pages]]:
        pages = metadata.write_ahead(pages, kv)
        context = pages, metadata.page_table, metadata.lengths, metadata.visibility, metadata.depths
        return grouped_attention(q, kv, *context, backend=self.runtime.kernel_backend), (kv, pages)

    def embed(self, token_ids: Int32[Array, "*shape"]) -> Float[Array, "*shape hidden"]:
        return self.embed_tokens(token_ids)

    def embed_image(
        self, pixels: UInt8[Array, "tokens bytes"], grid: Int32[Array, "2"]
    ) -> Float[Array, "tokens hidden"]:
        raise TypeError("this model has no vision tower")

    def without_vision(self) -> "Llama":
        return self

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]:
        if self.config.tied_embeddings:
            return self.embed_tokens.logits(hidden)
        return self.lm_head(hidden)

    def cache_layout(self) -> CacheLayout:
        return self.config.attention.cache_layout(self.config.num_layers, self.runtime)

    def attention_workspace(self, tokens: int) -> int:
        return 0

    def expands_prompts(self) -> bool:
        return False

    def kernel_backends(self) -> dict[str, str]:
        # Named for its stage, since a drafter's grouped_attention may take another back end.
        return self.config.attention.kernel_backend("verify_attention", self.runtime)

    def tensor_name(self, weight_name: str) -> str:
        return weight_name if weight_name.startswith("lm_head.") else f"model.{weight_name}"

    def ignores_tensor(self, bare_name: str) -> bool:
        return False

    def ties_head(self) -> bool:
        return self.config.tied_embeddings

    def untied(self) -> "Llama":
        return Llama(replace(self.config, tied_embeddings=False), self.runtime)

"""What the decode loop and the loaders need from a target model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float, Float32, Int32, UInt8

from kdtree_jax.layers.cache import AttentionMetadata, Cache, CacheLayout
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.vision_config import VisionConfig


class TargetPass(NamedTuple):
    hidden: Float[Array, "B Q hidden"]  # after the final norm
    taps: tuple[Float[Array, "B Q hidden"], ...]  # outputs of the tapped layers, with no norm
    kv: tuple[Float[Array, "B Q width"], ...]  # each layer's cache entries
    cache: Cache  # as it was given, unless the metadata has `write_counts`


class TargetConfig(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def stop_token_ids(self) -> tuple[int, ...]: ...

    @property
    def expert_share(self) -> float:
        """Of a layer's routed experts, the share that one token picks. 0 if there are none."""

    @property
    def has_latent_cache(self) -> bool:
        """Whether its attention is MLA, whose cache the devices cannot split by heads."""

    @property
    def vision(self) -> VisionConfig | None:
        """None if it reads only text."""

    def split_sizes(self) -> dict[str, int]:
        """The sizes that the device count must divide, by name."""

    def build(self, runtime: Runtime) -> "Target":
        """The model, with its weights declared but empty."""


class Target(Protocol):
    """An NNX module. Its methods see one shard."""

    @property
    def config(self) -> TargetConfig: ...

    @property
    def runtime(self) -> Runtime: ...

    def __call__(
        self,
        token_ids: Int32[Array, "B Q"],
        cache: Cache,
        metadata: AttentionMetadata,
        tap_ids: Sequence[int] = (),
        embeddings: Float[Array, "B Q hidden"] | None = None,
    ) -> TargetPass:
        """Runs new tokens, of which -1 is padding. Only packed prefill writes the cache.

        `embeddings` replace the tokens' own, as an image's do.
        """

    def embed(self, token_ids: Int32[Array, "*shape"]) -> Float[Array, "*shape hidden"]: ...

    def embed_image(
        self, pixels: UInt8[Array, "tokens bytes"], grid: Int32[Array, "2"]
    ) -> Float[Array, "tokens hidden"]:
        """Takes `Sizing.cut`'s patches, perhaps padded, and their rows and columns of tokens."""

    def without_vision(self) -> "Target":
        """The text model alone. It shares this one's weights."""

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]: ...

    def cache_layout(self) -> CacheLayout: ...

    def attention_workspace(self, tokens: int) -> int:
        """Bytes on a device that attention needs in such a pass, beyond a layer's activations."""

    def expands_prompts(self) -> bool:
        """Whether a prefill pass may expand a prompt's keys and values, which is faster."""

    def kernel_backends(self) -> dict[str, str]:
        """The back end of each op that the model calls."""

    def tensor_name(self, weight_name: str) -> str:
        """A weight's name in a Hugging Face checkpoint."""

    def ignores_tensor(self, bare_name: str) -> bool:
        """Whether a checkpoint may hold this unused tensor, named without `model.`."""

    def ties_head(self) -> bool:
        """Whether the config says that the head is the embedding."""

    def untied(self) -> "Target":
        """The empty model with a head of its own, for a checkpoint whose head is not tied."""

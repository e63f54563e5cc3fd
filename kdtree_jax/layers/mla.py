"""Multi-head latent attention, whose cache holds only the latent."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers import context_parallel
from kdtree_jax.layers.cache import AttentionMetadata, Pages
from kdtree_jax.layers.linear import Linear, RMSNorm, einsum
from kdtree_jax.layers.parameter import sharding_of
from kdtree_jax.layers.prepare import JoinedLinear, parameter_of
from kdtree_jax.layers.rope import Rope
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels import expanded, verify_attention
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.backends import may_use_mosaic

# For the keys and for the values. Each has the columns that its product sums over last.
UpProjections = tuple[Float[Array, "heads kv_rank plain"], Float[Array, "heads value kv_rank"]]


@dataclass(frozen=True)
class MLAConfig:
    heads: int
    q_rank: int | None
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    latent_norm_eps: float
    rope: Rope

    @classmethod
    def from_config(cls, config: Fields) -> "MLAConfig":
        config.only("attention_bias", False)
        rotary_dim = config.integer("qk_rope_head_dim")
        interleaved = config.boolean("rope_interleave", True)
        return cls(
            heads=config.integer("num_attention_heads"),
            q_rank=config.integer("q_lora_rank", None),
            kv_rank=config.integer("kv_lora_rank"),
            plain_dim=config.integer("qk_nope_head_dim"),
            rotary_dim=rotary_dim,
            value_dim=config.integer("v_head_dim"),
            # Moonshot's code and transformers ignore rms_norm_eps here; SGLang does not.
            latent_norm_eps=config.number("latent_norm_eps", 1e-6),
            rope=Rope.from_config(config, rotary_dim, interleaved=interleaved),
        )

    @property
    def geometry(self) -> Geometry:
        scale = (self.plain_dim + self.rotary_dim) ** -0.5 * self.rope.mla_score_factor
        return Geometry.latent(self.kv_rank + self.rotary_dim, self.kv_rank, scale)


class MLA(nnx.Module):
    """Devices split the heads. The latent is common to all heads, so each caches all of it,
    unless `context_parallel` splits the pages."""

    def __init__(self, hidden: int, config: MLAConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        dtype = runtime.dtype
        by_heads = ("heads", None)
        q_width = config.heads * (config.plain_dim + config.rotary_dim)
        if config.q_rank is None:
            self.q_proj = Linear(hidden, q_width, dtype, by_heads)
        else:
            self.q_a_proj = Linear(hidden, config.q_rank, dtype)
            self.q_a_layernorm = RMSNorm(config.q_rank, config.latent_norm_eps, dtype)
            self.q_b_proj = Linear(config.q_rank, q_width, dtype, by_heads)
        self.kv_a_proj_with_mqa = Linear(hidden, config.kv_rank + config.rotary_dim, dtype)
        self.kv_a_layernorm = RMSNorm(config.kv_rank, config.latent_norm_eps, dtype)
        kv_width = config.heads * (config.plain_dim + config.value_dim)
        self.kv_b_proj = Linear(config.kv_rank, kv_width, dtype, by_heads)
        self.o_proj = Linear(config.heads * config.value_dim, hidden, dtype, (None, "heads"))

    def __call__(
        self, x: Float[Array, "B Q hidden"], pages: Pages, metadata: AttentionMetadata
    ) -> tuple[Float[Array, "B Q hidden"], Float[Array, "B Q width"], Pages]:
        """Returns this shard's part of the output, the tokens' cache entries and the pages."""
        config = self.config
        q, q_rotary, latent, key = self.queries_and_latents(x, metadata.positions)
        kv = jnp.concatenate([latent, key], -1)
        pages = metadata.write_ahead(pages, kv)
        key_up, value_up = self.up_projections()
        prompt = self._prompt_to_expand(metadata, len(key_up))
        if prompt is not None:
            metadata = metadata._replace(lengths=jnp.where(prompt.starts < 0, metadata.lengths, 0))
        absorbed = einsum("bqhd,hcd->hbqc", q[..., : config.plain_dim], key_up)
        absorbed = jnp.concatenate([jnp.moveaxis(absorbed, 0, 2), q_rotary], -1)
        values = self.absorbed_attention(absorbed, kv, pages, metadata, value_up)
        if prompt is not None:  # its tiles saw no context above
            q = jnp.concatenate([q[..., : config.plain_dim], q_rotary], -1)
            ours = expanded.expanded_attention(
                q, pages, *prompt, key_up, value_up, scale=config.geometry.scale
            )
            values = jnp.where(prompt.starts[:, None, None, None] < 0, values, ours)
        return self.o_proj(values.reshape(*x.shape[:2], -1)), kv, pages

    def absorbed_attention(
        self,
        q: Float[Array, "B Q heads width"],
        kv: Float[Array, "B Q width"],
        pages: Pages,
        metadata: AttentionMetadata,
        value_up: Float[Array, "heads value kv_rank"],
    ) -> Float[Array, "B Q heads value"]:
        geometry = self.config.geometry
        if (share := metadata.share) is not None:
            return context_parallel.attend(q, kv, pages, share, value_up, geometry, self.runtime)
        mixed = verify_attention(
            q,
            kv,
            pages,
            metadata.page_table,
            metadata.lengths,
            metadata.visibility,
            scale=geometry.scale,
            value_dim=geometry.value_dim,
            backend=self.runtime.kernel_backend,
        )
        return einsum("bqhc,hdc->bqhd", mixed, value_up)

    def _prompt_to_expand(self, metadata: AttentionMetadata, heads: int) -> expanded.Prompt | None:
        """In a large pass of packed prefill, one prompt may attend to expanded keys and values."""
        config = self.config
        tiles = len(metadata.lengths)
        if metadata.write_counts is None or tiles < expanded.LEAST_TILES:
            return None
        if metadata.share is not None:  # a device would expand its keys for all devices' heads
            return None
        sizes = config.kv_rank, config.plain_dim, config.rotary_dim, config.value_dim
        unsupported = expanded.why_unsupported(self.runtime.dtype, tiles, sizes)
        if not may_use_mosaic(self.runtime.kernel_backend, unsupported):
            return None
        context = metadata.page_table, metadata.lengths, metadata.write_counts
        return expanded.longest_prompt(*context, heads * (config.plain_dim + config.value_dim))

    def queries_and_latents(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"]
    ) -> tuple[
        Float[Array, "B Q heads plain+rotary"],
        Float[Array, "B Q heads rotary"],
        Float[Array, "B Q kv_rank"],
        Float[Array, "B Q rotary"],
    ]:
        """The queries before RoPE, their last part after it, the latent and the rotary key."""
        config = self.config
        q, latent_and_key = self.compressed(x)
        if config.q_rank is not None:
            q = self.q_b_proj(self.q_a_layernorm(q))
        q = q.reshape(*x.shape[:2], -1, config.plain_dim + config.rotary_dim)
        rotary = config.rope.rotate(q[..., config.plain_dim :], positions)
        latent, key = jnp.split(latent_and_key, [config.kv_rank], -1)
        key = config.rope.rotate(key[:, :, None], positions)[:, :, 0]
        return q, rotary, self.kv_a_layernorm(latent), key

    def compressed(self, x: Float[Array, "B Q hidden"]) -> list[Float[Array, "B Q _"]]:
        """The queries, or their low-rank form, and the latent with the rotary key."""
        return [projection(x) for projection in self.input_projections()]

    def input_projections(self) -> list[Linear]:
        queries = self.q_proj if self.config.q_rank is None else self.q_a_proj
        return [queries, self.kv_a_proj_with_mqa]

    def up_projections(self) -> UpProjections:
        return _split_up(self.kv_b_proj.weight[...], self.config)

    def prepared(self, mesh: Mesh) -> "PreparedMLA":
        return PreparedMLA(self, mesh)


class PreparedMLA(MLA):
    """Joins the projections of the input, and splits `kv_b_proj`, which XLA would otherwise copy
    apart in every pass."""

    def __init__(self, source: MLA, mesh: Mesh) -> None:
        self.config = source.config
        self.runtime = source.runtime
        self.compress = JoinedLinear(source.input_projections(), mesh)
        if self.config.q_rank is not None:
            self.q_a_layernorm = source.q_a_layernorm
            self.q_b_proj = source.q_b_proj
        self.kv_a_layernorm = source.kv_a_layernorm
        self.o_proj = source.o_proj
        joint = source.kv_b_proj.weight
        split = jax.jit(_split_up, static_argnums=1, out_shardings=sharding_of(joint, mesh))
        self.key_up, self.value_up = (
            parameter_of(part, ("heads", None, None)) for part in split(joint[...], self.config)
        )

    def compressed(self, x: Float[Array, "B Q hidden"]) -> list[Float[Array, "B Q _"]]:
        return self.compress(x)

    def up_projections(self) -> UpProjections:
        return self.key_up[...], self.value_up[...]


def _split_up(
    joint: Float[Array, "heads*(plain+value) kv_rank"], config: MLAConfig
) -> UpProjections:
    by_head = joint.reshape(-1, config.plain_dim + config.value_dim, config.kv_rank)
    return by_head[:, : config.plain_dim].swapaxes(1, 2), by_head[:, config.plain_dim :]

"""Multi-head latent attention, in the absorbed form that never expands the cache."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers.cache import AttentionMetadata, Pages
from kdtree_jax.layers.fused import Fusable
from kdtree_jax.layers.linear import Linear, RMSNorm, einsum
from kdtree_jax.layers.parameter import declare, sharding_of
from kdtree_jax.layers.rope import Rope
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels import verify_attention
from pallas_kernels.attention.geometry import Geometry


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


class MLA(Fusable):
    """Devices split the heads. The latent is common to all heads, so each keeps all of it."""

    def __init__(self, hidden: int, config: MLAConfig, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime
        dtype, by_heads = runtime.dtype, ("heads", None)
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
        self.sharing_input = "q_a_proj" if config.q_rank else "q_proj", "kv_a_proj_with_mqa"

    def __call__(
        self, x: Float[Array, "B Q hidden"], pages: Pages, metadata: AttentionMetadata
    ) -> tuple[Float[Array, "B Q hidden"], Float[Array, "B Q width"], Pages]:
        """Returns this shard's part of the output, the tokens' cache entries and the pages."""
        config = self.config
        q, q_rotary, latent, key = self.queries_and_latents(x, metadata.positions)
        kv = jnp.concatenate([latent, key], -1)
        pages = metadata.write_ahead(pages, kv)
        key_up, value_up = self.up_projections()
        absorbed = einsum("bqhd,hdc->hbqc", q[..., : key_up.shape[1]], key_up)
        mixed = verify_attention(
            jnp.concatenate([jnp.moveaxis(absorbed, 0, 2), q_rotary], -1),
            kv,
            pages,
            metadata.page_table,
            metadata.lengths,
            metadata.visibility,
            scale=config.geometry.scale,
            value_dim=config.kv_rank,
            backend=self.runtime.kernel_backend,
        )
        values = einsum("bqhc,hdc->bqhd", mixed, value_up)
        return self.o_proj(values.reshape(*x.shape[:2], -1)), kv, pages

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
        q, latent_and_key = self.project(x)
        if config.q_rank is not None:
            q = self.q_b_proj(self.q_a_layernorm(q))
        q = q.reshape(*x.shape[:2], -1, config.plain_dim + config.rotary_dim)
        rotary = config.rope.rotate(q[..., config.plain_dim :], positions)
        latent, key = jnp.split(latent_and_key, [config.kv_rank], -1)
        key = config.rope.rotate(key[:, :, None], positions)[:, :, 0]
        return q, rotary, self.kv_a_layernorm(latent), key

    def up_projections(
        self,
    ) -> tuple[Float[Array, "heads _ kv_rank"], Float[Array, "heads value kv_rank"]]:
        if hasattr(self, "kv_b_proj"):
            return _split_up(self.kv_b_proj.weight[...], self.config)
        return self.key_up[...], self.value_up[...]

    def rearrange(self, mesh: Mesh) -> None:
        """Splits `kv_b_proj`, which XLA would otherwise copy apart in every pass.

        The keys' half gets rows of zeros for the queries' rotary part, which saves a copy too.
        """
        super().rearrange(mesh)
        joint = self.kv_b_proj.weight
        split = jax.jit(_split_and_pad, static_argnums=1, out_shardings=sharding_of(joint, mesh))
        self.key_up, self.value_up = (
            declare(part.shape, part.dtype, ("heads", None, None)).replace(part)
            for part in split(joint[...], self.config)
        )
        del self.kv_b_proj


def _split_up(
    joint: Float[Array, "heads*(plain+value) kv_rank"], config: MLAConfig
) -> tuple[Float[Array, "heads plain kv_rank"], Float[Array, "heads value kv_rank"]]:
    by_head = joint.reshape(-1, config.plain_dim + config.value_dim, config.kv_rank)
    return by_head[:, : config.plain_dim], by_head[:, config.plain_dim :]


def _split_and_pad(
    joint: Float[Array, "heads*(plain+value) kv_rank"], config: MLAConfig
) -> tuple[Float[Array, "heads plain+rotary kv_rank"], Float[Array, "heads value kv_rank"]]:
    key_up, value_up = _split_up(joint, config)
    return jnp.pad(key_up, ((0, 0), (0, config.rotary_dim), (0, 0))), value_up

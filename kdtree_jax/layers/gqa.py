"""The projections of grouped-query attention, with or without a norm on queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers.cache import CacheLayout
from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.prepare import JoinedLinear
from kdtree_jax.layers.rope import Rope
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels.attention import attention_backend
from pallas_kernels.attention.geometry import Geometry


@dataclass(frozen=True)
class GQAConfig:
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    qk_norm: bool = True  # on each head, before RoPE

    @classmethod
    def from_config(
        cls,
        config: Fields,
        *,
        head_dim: int,
        qk_norm: bool,
        default_theta: float | None = None,
        interleaved: bool = False,
    ) -> "GQAConfig":
        heads = config.integer("num_attention_heads")
        if heads % (kv_heads := config.integer("num_key_value_heads", heads)):
            raise config.error("num_key_value_heads", f"({kv_heads}) must divide the {heads} heads")
        if head_dim % 2 or not head_dim:
            raise config.error("head_dim", f"is {head_dim}, but RoPE needs an even number")
        rope = Rope.from_config(
            config, head_dim, interleaved=interleaved, default_theta=default_theta
        )
        return cls(heads, kv_heads, head_dim, config.number("rms_norm_eps"), rope, qk_norm)

    def kv_heads_per_shard(self, shards: int) -> int:
        """Whole heads where the split allows; else a copy for each query head that needs one."""
        if self.kv_heads % shards == 0:
            return self.kv_heads // shards
        return 1 if shards % self.kv_heads == 0 else self.heads // shards

    def cache_layout(self, layers: int, runtime: Runtime) -> CacheLayout:
        kv_heads = self.kv_heads_per_shard(runtime.shards) * runtime.shards
        return CacheLayout(layers, kv_heads * 2 * self.head_dim, runtime.dtype, "heads")

    def kernel_backend(self, op: str, runtime: Runtime) -> dict[str, str]:
        geometry = Geometry.grouped(1, self.head_dim, window=None)
        return {op: attention_backend(op, runtime.kernel_backend, runtime.dtype, geometry)}


class GQA(nnx.Module):
    """With `reads_context`, `kv` is also called on states that have no queries, as in DFlash."""

    def __init__(
        self, hidden: int, config: GQAConfig, runtime: Runtime, *, reads_context: bool = False
    ) -> None:
        self.config = config
        self.runtime = runtime
        self.reads_context = reads_context
        self.splits_kv = config.kv_heads % runtime.shards == 0
        dtype = runtime.dtype
        kv_axes = ("heads" if self.splits_kv else None, None)
        self.q_proj = Linear(hidden, config.heads * config.head_dim, dtype, ("heads", None))
        self.k_proj = Linear(hidden, config.kv_heads * config.head_dim, dtype, kv_axes)
        self.v_proj = Linear(hidden, config.kv_heads * config.head_dim, dtype, kv_axes)
        self.o_proj = Linear(config.heads * config.head_dim, hidden, dtype, (None, "heads"))
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.norm_eps, dtype)
            self.k_norm = RMSNorm(config.head_dim, config.norm_eps, dtype)

    def project(self, x: Float[Array, "B Q hidden"]) -> list[Float[Array, "B Q _"]]:
        return [self.q_proj(x), self.k_proj(x), self.v_proj(x)]

    def kv(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q width"]:
        """Cache entries: for each of this shard's key-value heads, its key and then its value."""
        return self._entries(self.k_proj(x), self.v_proj(x), positions)

    def attention_inputs(
        self, projected: Sequence[Float[Array, "B Q _"]], positions: Int32[Array, "B Q"]
    ) -> tuple[Float[Array, "B Q heads head_dim"], Float[Array, "B Q width"]]:
        """The queries and the cache entries, from the results of `project`."""
        q, k, v = projected
        q = self._heads(q)
        q = self.config.rope.rotate(self.q_norm(q) if self.config.qk_norm else q, positions)
        return q, self._entries(k, v, positions)

    def output(self, mixed: Float[Array, "B Q heads head_dim"]) -> Float[Array, "B Q hidden"]:
        """This shard's part of the sum. The caller all-reduces it."""
        return self.o_proj(mixed.reshape(*mixed.shape[:2], -1))

    def prepared(self, mesh: Mesh) -> "PreparedGQA":
        return PreparedGQA(self, mesh)

    def _entries(
        self,
        k: Float[Array, "B Q kv_width"],
        v: Float[Array, "B Q kv_width"],
        positions: Int32[Array, "B Q"],
    ) -> Float[Array, "B Q width"]:
        config = self.config
        shards = self.runtime.shards
        k = self._heads(k)
        keys = config.rope.rotate(self.k_norm(k) if config.qk_norm else k, positions)
        kv = jnp.concatenate([keys, self._heads(v)], -1)
        if not self.splits_kv:
            count = config.kv_heads_per_shard(shards)
            copies = self.runtime.shard_index() * count + lax.iota(jnp.int32, count)
            kv = kv[:, :, copies * config.kv_heads // (count * shards)]
        return kv.reshape(*kv.shape[:2], -1)

    def _heads(self, x: Float[Array, "B Q width"]) -> Float[Array, "B Q heads head_dim"]:
        return x.reshape(*x.shape[:2], -1, self.config.head_dim)


class PreparedGQA(GQA):
    """Projections that always run together are one product."""

    def __init__(self, source: GQA, mesh: Mesh) -> None:
        self.config = source.config
        self.runtime = source.runtime
        self.splits_kv = source.splits_kv
        q, k, v = source.q_proj, source.k_proj, source.v_proj
        groups = [[q], [k, v]] if source.reads_context else [[q, k, v]]
        self.joined = nnx.List(JoinedLinear(group, mesh) for group in groups)
        self.o_proj = source.o_proj
        if self.config.qk_norm:
            self.q_norm = source.q_norm
            self.k_norm = source.k_norm

    def project(self, x: Float[Array, "B Q hidden"]) -> list[Float[Array, "B Q _"]]:
        return [part for joined in self.joined for part in joined(x)]

    def kv(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q width"]:
        *_, k, v = self.joined[-1](x)
        return self._entries(k, v, positions)

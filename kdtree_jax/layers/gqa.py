"""The projections of grouped-query attention, with or without a norm on queries and keys."""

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
from kdtree_jax.layers.stream import Stream, after_norm
from pallas_kernels.attention import attention_backend
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.backends import Backend
from pallas_kernels.matmul import RowBlocks, matmul_blocks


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

    def attention_inputs(
        self, norm: RMSNorm, stream: Stream, positions: Int32[Array, "B Q"], backend: Backend
    ) -> tuple[Float[Array, "T hidden"], Float[Array, "B Q heads dim"], Float[Array, "B Q width"]]:
        """The stream's total, the queries and the cache entries."""
        projected = [
            after_norm(norm, stream, weight=matrix, backend=backend)
            for matrix in self.input_matrices()
        ]
        q_width = self.o_proj.weight.shape[1]
        q, kv = jnp.split(jnp.concatenate([each.product for each in projected], -1), [q_width], -1)
        return projected[-1].stream, self._queries(q, positions), self._entries(kv, positions)

    def queries(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q heads dim"]:
        """Of states that are already normed. It needs `reads_context`."""
        matrix, _ = self.input_matrices()
        return self._queries(matmul_blocks(x, matrix), positions)

    def kv(
        self, x: Float[Array, "B Q hidden"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q width"]:
        """The cache entries of states that have no queries. It needs `reads_context`."""
        _, keys_and_values = self.input_matrices()
        return self._entries(matmul_blocks(x, keys_and_values), positions)

    def input_matrices(self) -> list[RowBlocks]:
        return [[linear.weight[...] for linear in group] for group in self.input_groups()]

    def input_groups(self) -> list[list[Linear]]:
        """The projections that always run together."""
        q, k, v = self.q_proj, self.k_proj, self.v_proj
        return [[q], [k, v]] if self.reads_context else [[q, k, v]]

    def prepared(self, mesh: Mesh) -> "PreparedGQA":
        return PreparedGQA(self, mesh)

    def _queries(
        self, projected: Float[Array, "... q_width"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q heads dim"]:
        q = projected.reshape(*positions.shape, -1, self.config.head_dim)
        return self.config.rope.rotate(self.q_norm(q) if self.config.qk_norm else q, positions)

    def _entries(
        self, keys_and_values: Float[Array, "... 2*kv_width"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q width"]:
        """For each of this shard's key-value heads, its key and then its value."""
        config = self.config
        shards = self.runtime.shards
        k, v = (
            half.reshape(*positions.shape, -1, config.head_dim)
            for half in jnp.split(keys_and_values, 2, -1)
        )
        keys = config.rope.rotate(self.k_norm(k) if config.qk_norm else k, positions)
        kv = jnp.concatenate([keys, v], -1)
        if not self.splits_kv:
            count = config.kv_heads_per_shard(shards)
            copies = self.runtime.shard_index() * count + lax.iota(jnp.int32, count)
            kv = kv[:, :, copies * config.kv_heads // (count * shards)]
        return kv.reshape(*kv.shape[:2], -1)


class PreparedGQA(GQA):
    """Projections that always run together are one product."""

    def __init__(self, source: GQA, mesh: Mesh) -> None:
        self.config = source.config
        self.runtime = source.runtime
        self.splits_kv = source.splits_kv
        self.joined = nnx.List(JoinedLinear(group, mesh) for group in source.input_groups())
        self.o_proj = source.o_proj
        if self.config.qk_norm:
            self.q_norm = source.q_norm
            self.k_norm = source.k_norm

    def input_matrices(self) -> list[RowBlocks]:
        return [[joined.weight[...]] for joined in self.joined]

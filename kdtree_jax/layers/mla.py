"""Multi-head latent attention, whose cache holds only the latent."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers import context_parallel
from kdtree_jax.layers.cache import AttentionMetadata, Pages, Prompts
from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.parameter import sharding_of
from kdtree_jax.layers.prepare import JoinedLinear, parameter_of
from kdtree_jax.layers.rope import Rope
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream, after_norm, out_of_block
from pallas_kernels import expanded
from pallas_kernels.absorb import absorb, low_rank
from pallas_kernels.absorb.low_rank import LowRank
from pallas_kernels.absorb.xla import Absorbed
from pallas_kernels.attention.geometry import Geometry
from pallas_kernels.attention.latent import latent_attention
from pallas_kernels.backends import Backend, may_use_mosaic
from pallas_kernels.matmul import RowBlocks

# The keys' and the values'. In each, the last axis is the one that its product sums over.
UpProjections = tuple[Float[Array, "heads kv_rank plain"], Float[Array, "heads value kv_rank"]]
Queries = Float[Array, "B Q heads plain+rotary"]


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

    def can_expand(self, runtime: Runtime, tiles: int = 0) -> bool:
        """Whether expanded attention's kernels take a prefill pass of so many tiles."""
        sizes = self.kv_rank, self.plain_dim, self.rotary_dim, self.value_dim
        unsupported = expanded.why_unsupported(runtime.dtype, tiles, sizes)
        return not runtime.splits_cache and may_use_mosaic(runtime.kernel_backend, unsupported)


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
        self,
        norm: RMSNorm,
        stream: Stream,
        pages: Pages,
        metadata: AttentionMetadata,
        backend: Backend,
    ) -> tuple[Stream, Float[Array, "B Q width"], Pages]:
        """Also returns the tokens' cache entries and the pages."""
        x, q, absorbed = self.attention_inputs(norm, stream, metadata.positions, backend)
        pages = metadata.write_ahead(pages, absorbed.entries)
        values = self._attend(q, absorbed, pages, metadata)
        if (riders := metadata.riders) is not None:
            of_nodes = Absorbed.of(riders.take(absorbed.q), riders.take(absorbed.entries))
            attended = self._attend(None, of_nodes, pages, riders.metadata)
            values = riders.put(values, attended)
        stream = out_of_block(x, values, self.o_proj, self.runtime, backend)
        return stream, absorbed.entries, pages

    def attention_inputs(
        self, norm: RMSNorm, stream: Stream, positions: Int32[Array, "B Q"], backend: Backend
    ) -> tuple[Float[Array, "T hidden"], Queries | None, Absorbed]:
        """The stream's total, the queries before RoPE, and what absorbed attention takes.

        The kernels never write out the queries of a few tokens, so those are None.
        """
        config = self.config
        x, _, compressed, _ = after_norm(
            norm, stream, weight=self.down_projections(), backend=backend
        )
        q = self._queries(compressed, positions.shape, backend)
        key_up, _ = self.up_projections()
        absorbed = absorb(
            q,
            compressed.reshape(*positions.shape, -1),
            self.kv_a_layernorm.weight[...],
            key_up,
            config.rope.turns(positions),
            eps=self.kv_a_layernorm.eps,
            interleaved=config.rope.interleaved,
            fp8=self.runtime.fp8_cache,
            backend=backend,
        )
        return x, None if isinstance(q, LowRank) else q, absorbed

    def _queries(
        self, compressed: Float[Array, "T width"], shape: tuple[int, ...], backend: Backend
    ) -> Queries | LowRank:
        config = self.config
        if config.q_rank is None:
            q = compressed[:, : -config.geometry.span]
        else:  # both ways read the first `q_rank` columns
            norm, up = self.q_a_layernorm, self.q_b_proj.weight[...]
            if backend != "xla" and len(compressed) <= low_rank.MOST_TOKENS:
                return LowRank(norm.weight[...], up)
            q = after_norm(norm, Stream(compressed), weight=up, backend=backend).product
        return q.reshape(*shape, -1, config.plain_dim + config.rotary_dim)

    def _attend(
        self,
        q: Queries | None,
        absorbed: Absorbed,
        pages: Pages,
        metadata: AttentionMetadata,
    ) -> Float[Array, "B Q heads value"]:
        """Only a prompt that is expanded needs `q`."""
        config = self.config
        geometry = config.geometry
        key_up, value_up = self.up_projections()
        inputs = absorbed.q, absorbed.new_rows, pages
        if (share := metadata.share) is not None:
            # No prompt is expanded, since each device would expand its keys for all devices' heads.
            return context_parallel.attend(*inputs, share, value_up, geometry, self.runtime)
        scale = geometry.scale

        def absorbed_attention(lengths: Int32[Array, "B"]) -> Float[Array, "B Q heads value"]:
            context = metadata.page_table, lengths, metadata.visibility
            backend = self.runtime.kernel_backend
            return latent_attention(*inputs, *context, value_up, scale=scale, backend=backend)

        prompt = self._prompt_to_expand(metadata, len(key_up))
        if prompt is None:
            return absorbed_attention(metadata.lengths)
        assert q is not None
        q = jnp.concatenate([q[..., : config.plain_dim], absorbed.q[..., config.kv_rank :]], -1)
        of_prompt = expanded.expanded_attention(q, pages, *prompt, key_up, value_up, scale=scale)
        others = prompt.starts < 0
        any_length_fits = len(prompt.pages) == metadata.page_table.shape[1]
        if metadata.prompts == Prompts.ONE and any_length_fits:  # so the other tiles are padding
            return jnp.where(others[:, None, None, None], 0, of_prompt)
        values = absorbed_attention(jnp.where(others, metadata.lengths, 0))
        return jnp.where(others[:, None, None, None], values, of_prompt)

    def _prompt_to_expand(self, metadata: AttentionMetadata, heads: int) -> expanded.Prompt | None:
        """In a large pass of packed prefill, one prompt may attend to expanded keys and values."""
        config = self.config
        tiles = len(metadata.lengths)
        if metadata.write_counts is None or tiles < expanded.LEAST_TILES:
            return None
        if not config.can_expand(self.runtime, tiles):
            return None
        context = metadata.page_table, metadata.lengths, metadata.write_counts
        return expanded.longest_prompt(*context, heads * (config.plain_dim + config.value_dim))

    def down_projections(self) -> RowBlocks:
        """To the queries or their low-rank form, and then to the latent and the rotary key."""
        return [linear.weight[...] for linear in self.input_linears()]

    def input_linears(self) -> list[Linear]:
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
        self.compress = JoinedLinear(source.input_linears(), mesh)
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

    def down_projections(self) -> RowBlocks:
        return [self.compress.weight[...]]

    def up_projections(self) -> UpProjections:
        return self.key_up[...], self.value_up[...]


def _split_up(
    joint: Float[Array, "heads*(plain+value) kv_rank"], config: MLAConfig
) -> UpProjections:
    by_head = joint.reshape(-1, config.plain_dim + config.value_dim, config.kv_rank)
    return by_head[:, : config.plain_dim].swapaxes(1, 2), by_head[:, config.plain_dim :]

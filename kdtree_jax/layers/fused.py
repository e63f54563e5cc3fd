"""A Kimi layer for up to 64 tokens in 10 to 12 launches. `KimiLayer` defines what it computes.

So few tokens are bound by the latency of launches, not by arithmetic. Here each small op is part
of a product's kernel, and each residual addition waits for the kernel that reads its result.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.layers.cache import AttentionMetadata, Pages
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.mla import PreparedMLA
from kdtree_jax.layers.moe import MoE
from kdtree_jax.layers.rope import Rope
from pallas_kernels import absorb as absorbing
from pallas_kernels.absorb import absorb
from pallas_kernels.attention import latent
from pallas_kernels.backends import may_use_mosaic
from pallas_kernels.experts import all_experts
from pallas_kernels.norm_project import Projected, norm_project
from pallas_kernels.project import project
from pallas_kernels.thin import tiles as thin_tiles

# Every block of that kernel reads all tokens. Beyond this, a norm and then cuBLAS are faster.
_MAX_TOKENS_TO_COMPRESS = 32

Layer = Any  # a `KimiLayer`, after `prepare_weights`


class Stream(NamedTuple):
    """The residual stream, with an update that has not been added yet."""

    x: Float[Array, "B Q hidden"]
    update: Float[Array, "B Q hidden"] | None = None

    def total(self) -> Float[Array, "B Q hidden"]:
        return self.x if self.update is None else self.x + self.update


def fits(layer: Layer, tokens: int) -> bool:
    """Whether the Mosaic kernels can run all of `layer`. Its weights are one shard's."""
    mla = layer.self_attn
    runtime = layer.runtime
    if not isinstance(mla, PreparedMLA) or mla.config.q_rank is None:
        return False
    block: Any = layer.mlp.shared_experts if isinstance(layer.mlp, MoE) else layer.mlp
    linears: list[Any] = [mla.compress, mla.q_b_proj, mla.o_proj, block.gate_up, block.down_proj]
    if isinstance(layer.mlp, MoE):
        linears.append(layer.mlp.gate)
    if any(linear.weight.dtype != runtime.dtype for linear in linears):
        return False
    config = mla.config
    wanted = (runtime.dtype, tokens)
    outputs, inputs = zip(*(linear.weight.shape for linear in linears), strict=True)
    unsupported = (
        thin_tiles.why_unsupported(*wanted, outputs, inputs)
        or absorbing.why_unsupported(
            *wanted, outputs[0], config.kv_rank, config.plain_dim, config.rotary_dim
        )
        or latent.why_unsupported(*wanted, config.geometry, config.value_dim)
    )
    return may_use_mosaic(runtime.kernel_backend, unsupported)


@jax.jit  # so that equal layers are traced and lowered once
def run(
    layer: Layer,
    stream: Stream,
    live: Bool[Array, "B Q"],
    pages: Pages,
    metadata: AttentionMetadata,
) -> tuple[Stream, Float[Array, "B Q width"], Pages]:
    """Returns the stream, the tokens' cache entries and the pages."""
    rows = jax.tree.map(_rows, stream)
    rows, kv, pages = _attend(layer, rows, pages, metadata)
    rows = _feed_forward(layer, rows, live.reshape(-1))
    return jax.tree.map(lambda x: x.reshape(stream.x.shape), rows), kv, pages


def _attend(
    layer: Layer, stream: Stream, pages: Pages, metadata: AttentionMetadata
) -> tuple[Stream, Float[Array, "B Q width"], Pages]:
    mla = layer.self_attn
    backend = layer.runtime.kernel_backend
    config = mla.config
    positions = metadata.positions
    first = backend if positions.size <= _MAX_TOKENS_TO_COMPRESS else "xla"
    compressed = _after(
        layer.input_layernorm, stream, weight=mla.compress.weight[...], backend=first
    )
    q = _after(
        mla.q_a_layernorm,
        Stream(compressed.product),
        weight=mla.q_b_proj.weight[...],
        backend=backend,
    )
    absorbed = absorb(
        q.product.reshape(*positions.shape, -1, config.plain_dim + config.rotary_dim),
        compressed.product.reshape(*positions.shape, -1),
        mla.kv_a_layernorm.weight[...],
        mla.key_up[...],
        _turns(config.rope, positions),
        eps=mla.kv_a_layernorm.eps,
        interleaved=config.rope.interleaved,
        backend=backend,
    )
    pages = metadata.write_ahead(pages, absorbed.entries)
    value_up = mla.value_up[...]
    if metadata.share is not None:  # a collective parts attention from the value projection
        values = mla.absorbed_attention(absorbed.q, absorbed.entries, pages, metadata, value_up)
    else:
        values = latent.latent_attention(
            absorbed.q,
            absorbed.new_rows,
            pages,
            metadata.page_table,
            metadata.lengths,
            metadata.visibility,
            value_up,
            scale=config.geometry.scale,
            backend=backend,
        )
    partial = project(_rows(values), mla.o_proj.weight[...], backend=backend)
    return Stream(compressed.stream, layer.runtime.all_reduce(partial)), absorbed.entries, pages


def _feed_forward(layer: Layer, stream: Stream, live: Bool[Array, "T"]) -> Stream:
    mlp = layer.mlp
    norm = layer.post_attention_layernorm
    backend = layer.runtime.kernel_backend
    if isinstance(mlp, MoE):
        shared: Any = mlp.shared_experts
        matrices = {"weight": mlp.gate.weight[...], "gate_up": shared.gate_up.weight[...]}
        inputs = _after(norm, stream, **matrices, out_dtype=jnp.float32, backend=backend)
        partial = all_experts(
            inputs.normed,
            *mlp.gate.choose(inputs.product, live),
            *mlp.experts.matrices(),
            inputs.activations,
            shared.down_proj.weight[...],
            backend=backend,
        )
    else:
        inputs = _after(norm, stream, gate_up=mlp.gate_up.weight[...], backend=backend)
        partial = project(inputs.activations, mlp.down_proj.weight[...], backend=backend)
    return Stream(inputs.stream, layer.runtime.all_reduce(partial))


def _after(norm: RMSNorm, stream: Stream, **options: Any) -> Projected:
    return norm_project(stream.x, norm.weight[...], eps=norm.eps, update=stream.update, **options)


def _turns(rope: Rope, positions: Int32[Array, "B Q"]) -> Float32[Array, "B Q rotary"]:
    """Cosines, then sines: what RoPE makes of pairs (1, 0). XLA computes them once a pass."""
    unit = jnp.float32([1, 0])
    pairs = len(rope.frequencies)
    units = jnp.tile(unit, pairs) if rope.interleaved else jnp.repeat(unit, pairs)
    return rope.rotate(units[None, None, None], positions)[:, :, 0]


def _rows(x: Float[Array, "B Q ..."]) -> Float[Array, "T width"]:
    return x.reshape(x.shape[0] * x.shape[1], -1)

"""A Kimi layer for up to 64 tokens in 10 to 12 launches. `KimiLayer` defines what it computes.

So few tokens are bound by the latency of launches, not by arithmetic. Here each small op is part
of a product's kernel, and each residual addition waits for the kernel that reads its result.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.layers import context_parallel
from kdtree_jax.layers.cache import AttentionMetadata, Pages
from kdtree_jax.layers.mla import PreparedMLA
from kdtree_jax.layers.moe import MoE
from kdtree_jax.layers.rope import Rope
from kdtree_jax.layers.stream import Stream, after_norm, as_rows, dense_feed_forward, into_attention
from pallas_kernels import absorb as absorbing
from pallas_kernels.absorb import absorb
from pallas_kernels.attention import latent
from pallas_kernels.backends import may_use_mosaic
from pallas_kernels.experts import all_experts
from pallas_kernels.project import project
from pallas_kernels.thin import tiles as thin_tiles

Layer = Any  # a `KimiLayer`, after `prepare_weights`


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
    rows = jax.tree.map(as_rows, stream)
    rows, kv, pages = _attend(layer, rows, pages, metadata)
    if isinstance(layer.mlp, MoE):
        rows = _experts(layer, rows, live.reshape(-1))
    else:
        rows = dense_feed_forward(layer, rows)
    return jax.tree.map(lambda x: x.reshape(stream.x.shape), rows), kv, pages


def _attend(
    layer: Layer, stream: Stream, pages: Pages, metadata: AttentionMetadata
) -> tuple[Stream, Float[Array, "B Q width"], Pages]:
    mla = layer.self_attn
    backend = layer.runtime.kernel_backend
    config = mla.config
    positions = metadata.positions
    compressed = into_attention(layer.input_layernorm, stream, mla.compress.weight[...], backend)
    q = after_norm(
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
        inputs = absorbed.q, absorbed.new_rows, pages, metadata.share, value_up
        values = context_parallel.attend(*inputs, config.geometry, layer.runtime)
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
    partial = project(as_rows(values), mla.o_proj.weight[...], backend=backend)
    return Stream(compressed.stream, layer.runtime.all_reduce(partial)), absorbed.entries, pages


def _experts(layer: Layer, stream: Stream, live: Bool[Array, "T"]) -> Stream:
    mlp = layer.mlp
    norm = layer.post_attention_layernorm
    backend = layer.runtime.kernel_backend
    shared = mlp.shared_experts
    matrices = {"weight": mlp.gate.weight[...], "gate_up": shared.gate_up.weight[...]}
    inputs = after_norm(norm, stream, **matrices, out_dtype=jnp.float32, backend=backend)
    expert_ids, routing_weights = mlp.gate.choose(inputs.product, live)
    gate, up, down = mlp.experts.matrices()
    partial = all_experts(
        inputs.normed,
        expert_ids,
        routing_weights,
        gate,
        up,
        down,
        inputs.activations,
        shared.down_proj.weight[...],
        backend=backend,
    )
    return Stream(inputs.stream, layer.runtime.all_reduce(partial))


def _turns(rope: Rope, positions: Int32[Array, "B Q"]) -> Float32[Array, "B Q rotary"]:
    """Cosines, then sines: what RoPE makes of pairs (1, 0). XLA computes them once a pass."""
    unit = jnp.float32([1, 0])
    pairs = len(rope.frequencies)
    units = jnp.tile(unit, pairs) if rope.interleaved else jnp.repeat(unit, pairs)
    return rope.rotate(units[None, None, None], positions)[:, :, 0]

"""A `GQALayer` for up to 64 tokens, with its additions, norms and activation in its products."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from kdtree_jax.layers.gqa import PreparedGQA
from kdtree_jax.layers.gqa_layer import Attend
from kdtree_jax.layers.stream import Stream, as_rows, dense_feed_forward, into_attention
from pallas_kernels.backends import may_use_mosaic
from pallas_kernels.project import project
from pallas_kernels.thin import tiles as thin_tiles

# The largest that the kernels were tuned on: gate and up of Kimi's dense layer, on one GPU of
# eight. A larger product is bound by bandwidth, so a launch less gains little over cuBLAS.
_LARGEST_MATRIX = 4608 * 7168

Layer = Any  # a `GQALayer`, perhaps after `prepare_weights`


def run_where_it_fits[Kept](
    layer: Layer, stream: Stream, positions: Int32[Array, "B Q"], attend: Attend[Kept]
) -> tuple[Stream, Kept]:
    if fits(layer, positions.size):
        return run(layer, stream, positions, attend)
    x, kept = layer(stream.total(), positions, attend)
    return Stream(x), kept


def fits(layer: Layer, tokens: int) -> bool:
    """Whether the Mosaic kernels should run `layer`. Its weights are one shard's."""
    attention = layer.self_attn
    runtime = layer.runtime
    if not isinstance(attention, PreparedGQA):
        return False
    mlp = layer.mlp
    linears: list[Any] = [*attention.joined, attention.o_proj, mlp.gate_up, mlp.down_proj]
    if max(linear.weight.size for linear in linears) > _LARGEST_MATRIX:
        return False
    outputs, inputs = zip(*(linear.weight.shape for linear in linears), strict=True)
    unsupported = thin_tiles.why_unsupported(runtime.dtype, tokens, outputs, inputs)
    return may_use_mosaic(runtime.kernel_backend, unsupported)


def run[Kept](
    layer: Layer, stream: Stream, positions: Int32[Array, "B Q"], attend: Attend[Kept]
) -> tuple[Stream, Kept]:
    attention = layer.self_attn
    backend = layer.runtime.kernel_backend
    rows = jax.tree.map(as_rows, stream)
    parts = []
    for joined in attention.joined:
        projected = into_attention(layer.input_layernorm, rows, joined.weight[...], backend)
        parts += jnp.split(projected.product.reshape(*positions.shape, -1), joined.cuts, -1)
    mixed, kept = attend(*attention.attention_inputs(parts, positions))
    partial = project(as_rows(mixed), attention.o_proj.weight[...], backend=backend)
    rows = dense_feed_forward(layer, Stream(projected.stream, layer.runtime.all_reduce(partial)))
    return jax.tree.map(lambda x: x.reshape(stream.x.shape), rows), kept

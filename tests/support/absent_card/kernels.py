"""`python -m tests.support.absent_card.kernels sm_120` compiles each kernel at Kimi's shapes."""

import sys
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS
from pallas_kernels import Tree, accept_tree, build_tree, verify_attention
from pallas_kernels.absorb import absorb
from pallas_kernels.absorb.low_rank import LowRank
from pallas_kernels.attention import grouped_attention
from pallas_kernels.attention.latent import latent_attention
from pallas_kernels.attention.mergeable import partial_attention
from pallas_kernels.experts import Packed, all_experts, routed_experts
from pallas_kernels.norm_project import norm_project
from pallas_kernels.project import project
from pallas_kernels.route import route
from pallas_kernels.top_logits import top_logits
from pallas_kernels.write_entries import write_entries
from tests.support.absent_card.cards import pretend


def calls(array):
    """Each op, with its arguments and its static ones."""
    f32, bf16, i32, boolean = (partial(array, t) for t in ("float32", "bfloat16", "int32", "bool"))

    def context(nodes, width, batch=1):
        return bf16(99, 64, width), i32(batch, 64), i32(batch), boolean(batch, nodes, nodes)

    def experts(tokens):
        shapes = (256, 7168), (256, 7168), (7168, 256)
        matrices = (Packed(i32(384, o, i // 8), bf16(384, o, i // 32)) for o, i in shapes)
        return bf16(tokens, 7168), i32(tokens, 8), f32(tokens, 8), *matrices

    def normed(x, gain, update, weight, gate_up, backend):
        matrices = {"weight": weight, "gate_up": gate_up}
        return norm_project(x, gain, eps=1e-5, update=update, **matrices, backend=backend)

    def conditioned(log_probs, token_ids, roots, child_rows, backend):
        options = {"budget": 7, "child_rows": child_rows, "backend": backend}
        return build_tree(log_probs, token_ids, roots, **options)

    yield conditioned, (f32(2, 43, 7), i32(2, 43, 7), i32(2), i32(2, 43, 7)), {}
    yield accept_tree, (Tree(*[i32(2, 16)] * 8), i32(2, 16)), {}
    yield build_tree, (f32(2, 7, 31), i32(2, 7, 31), i32(2)), {"budget": 31}
    yield top_logits, (f32(7, 20480),), {"topk": 31}
    yield (
        route,
        (f32(8, 384), f32(1, 384), boolean(8)),
        {"topk": 8, "normalize": True, "scaling": 2.8},
    )
    yield (
        grouped_attention,
        (bf16(1, 8, 8, 128), bf16(1, 8, 256), *context(8, 256), i32(1, 8)),
        {"window": 2048},
    )
    yield (
        verify_attention,
        (bf16(1, 64, 8, 576), bf16(1, 64, 576), *context(64, 576)),
        {"scale": 0.1},
    )
    yield (
        latent_attention,  # of several requests, which may share pages
        (bf16(16, 1, 8, 576), bf16(16, 8, 576), *context(1, 576, 16), bf16(8, 128, 512)),
        {"scale": 0.1},
    )
    yield (
        partial_attention,
        (bf16(1, 8, 64, 576), bf16(1, 8, 576), *context(8, 576)),
        {"scale": 0.1, "value_dim": 512},
    )
    fp8_pages = array("int16", 99, 64, 320)
    inputs = bf16(1, 8, 8, 576), bf16(1, 8, 576), fp8_pages, *context(8, 576)[1:]
    yield verify_attention, inputs, {"scale": 0.1}
    yield write_entries, ([bf16(99, 64, 576)] * 61, bf16(61, 8, 576), *[i32(8)] * 3), {}
    yield routed_experts, experts(2048), {}
    inputs = bf16(1, 8, 2112), bf16(512), bf16(8, 512, 128), f32(1, 8, 64)
    low_rank = LowRank(bf16(1536), bf16(1536, 1536))
    yield absorb, (low_rank, *inputs), {"eps": 1e-6, "interleaved": True}
    yield project, (bf16(32, 1024), bf16(7168, 1024)), {}
    yield project, (bf16(64, 256), bf16(7168, 256), bf16(64, 8, 7168), i32(64, 8)), {}
    for tokens in 1, 40:
        stream = bf16(tokens, 7168), bf16(7168), bf16(tokens, 7168)
        yield normed, (*stream, bf16(384, 7168), bf16(512, 7168)), {}
        yield normed, (bf16(tokens, 2112), bf16(1536), None, bf16(1536, 1536), None), {}
        inputs = bf16(1, tokens, 8, 192), bf16(1, tokens, 2112), bf16(512), bf16(8, 512, 128)
        yield absorb, (*inputs, f32(1, tokens, 64)), {"eps": 1e-6, "interleaved": True}
        yield absorb, (*inputs, f32(1, tokens, 64)), {"eps": 1e-6, "interleaved": True, "fp8": True}
        yield all_experts, (*experts(tokens), bf16(tokens, 256), bf16(7168, 256)), {}


def main():
    sharding = NamedSharding(pretend(sys.argv[1], 1), PartitionSpec())

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    for op, arguments, static in calls(array):
        function = partial(op, **static, backend="mosaic")
        lowered = jax.jit(function, compiler_options=GPU_COMPILER_OPTIONS).lower(*arguments)
        assert "call @mosaic_gpu" in lowered.as_text(), op
        lowered.compile()
    print("all kernels compiled")


if __name__ == "__main__":
    main()

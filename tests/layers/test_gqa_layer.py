"""Which kernels a drafter's or dense target's layer runs, and that they compute its result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.fields import Fields
from kdtree_jax.layers.gqa import GQA, GQAConfig
from kdtree_jax.layers.gqa_layer import GQALayer
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.sharding import make_mesh
from tests.support import bundles, lanes, layers, probes, toy
from tests.support.layers import prepared, with_weights

# Hidden size, heads, key-value heads, their size and the feed-forward width, on one GPU.
DEMO_DRAFTER = 128, 8, 2, 64, 640
KIMI_DRAFTER = 7168, 8, 1, 128, 2304
QWEN3_8B = 4096, 32, 8, 128, 12288
QWEN3_8B_OF_FOUR = 4096, 8, 2, 128, 3072


def declare_layer(sizes, dtype="bfloat16", *, reads_context=True, backend="auto"):
    hidden, heads, kv_heads, head_dim, width = sizes
    keys = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "rms_norm_eps": 1e-6}
    config = GQAConfig.from_config(
        Fields(keys, ""), head_dim=head_dim, qk_norm=True, default_theta=1e4
    )
    runtime = Runtime(dtype, kernel_backend=backend)
    return GQALayer(GQA(hidden, config, runtime, reads_context=reads_context), hidden, width)


def make_inputs(sizes, batch, nodes):
    stream = layers.random_stream(batch * nodes, sizes[0], "bfloat16")
    return stream, jnp.arange(batch * nodes).reshape(batch, nodes)


def run(layer, stream, positions):
    """With a stand-in for attention, which has its own tests, that returns its inputs."""
    return layer(stream, positions, lambda q, kv: (q, kv))


def check_against_float32(sizes, batch, nodes, **options):
    """Returns a function that runs the layer again."""
    layer = with_weights(declare_layer(sizes, **options))
    exact = layers.with_weights_of(layer, declare_layer(sizes, "float32", **options))
    stream, positions = make_inputs(sizes, batch, nodes)
    expected, expected_kv = run(exact, layers.widened(stream), positions)
    again = partial(run, prepared(layer), stream, positions)
    out, kv = again()
    assert layers.error_of_addition(stream, out, expected) < 2e-2
    assert bundles.relative_error(kv, np.float64(expected_kv)) < 1e-2
    return again


def test_the_emulated_kernels_compute_the_demos_drafter(pretend_hopper):
    with lanes.emulated():
        check_against_float32(DEMO_DRAFTER, 1, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [DEMO_DRAFTER, KIMI_DRAFTER, QWEN3_8B_OF_FOUR])
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (1, 8), (3, 11), (8, 8), (32, 8)])
def test_real_shapes_are_right_and_repeatable(sizes, batch, nodes):
    again = check_against_float32(sizes, batch, nodes, reads_context=sizes != QWEN3_8B_OF_FOUR)
    assert (again()[0].total() == again()[0].total()).all()


@pytest.mark.parametrize(("reads_context", "kernels"), [(True, 5), (False, 4)])
def test_every_product_is_a_kernel_of_ours(reads_context, kernels, pretend_hopper):
    layer = with_weights(declare_layer(DEMO_DRAFTER, reads_context=reads_context))
    layer = prepare_weights(layer, make_mesh(1), donate=True)
    assert not any(array.is_deleted() for array in jax.tree.leaves(layer))
    text = layers.lowered_for_a_gpu(jax.jit(run), layer, *make_inputs(DEMO_DRAFTER, 1, 8))
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert "dot_general" not in text


def test_what_the_kernels_cannot_take_or_were_not_tuned_for_runs_in_xla(pretend_hopper):
    def backend(sizes, **options):
        return jax.eval_shape(prepared, declare_layer(sizes, **options)).backend()

    assert backend(KIMI_DRAFTER) == backend(QWEN3_8B_OF_FOUR) == "auto"
    assert backend((576, 9, 3, 64, 1536)) == "xla"
    assert backend(DEMO_DRAFTER, dtype="float32") == backend(DEMO_DRAFTER, backend="xla") == "xla"
    assert backend(QWEN3_8B) == "xla"


def test_a_sharded_dense_target_gives_the_same_logits_with_joined_weights(load_on, tmp_path):
    toy.write_config(tmp_path, toy.LLAMA)
    weights = load_on(2, tmp_path, load_format="dummy")
    token_ids = list(range(3, 14))
    logits = probes.target_logits(probes.as_on_a_gpu(weights), token_ids)
    np.testing.assert_allclose(logits, probes.target_logits(weights, token_ids), atol=1e-4)

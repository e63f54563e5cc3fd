"""The fused layer of drafters and dense targets against `GQALayer`, which defines it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.fields import Fields
from kdtree_jax.layers import fused_gqa
from kdtree_jax.layers.gqa import GQA, GQAConfig
from kdtree_jax.layers.gqa_layer import GQALayer
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream
from kdtree_jax.loading.dummy import with_random_weights
from kdtree_jax.sharding import make_mesh
from tests.support import bundles, lanes, probes, toy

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


def with_weights(layer):
    return with_random_weights(layer, make_mesh(1))


def prepared(layer):
    return prepare_weights(layer, make_mesh(1))


def make_inputs(hidden, batch, nodes):
    x, update = jnp.asarray(np.random.RandomState(0).randn(2, batch, nodes, hidden), "bfloat16")
    return Stream(x, update), jnp.arange(batch * nodes).reshape(batch, nodes)


def keep_the_queries(q, kv):
    """Stands in for attention, which is the same op on both paths."""
    return q, kv


def check_against_the_definition(layer, batch, nodes):
    stream, positions = make_inputs(len(layer.input_layernorm.weight), batch, nodes)
    expected, expected_kv = layer(stream.total(), positions, keep_the_queries)
    assert fused_gqa.fits(prepared(layer), batch * nodes)
    out, kv = fused_gqa.run(prepared(layer), stream, positions, keep_the_queries)
    # What the layer adds, since the stream itself would hide an error.
    before = np.float64(stream.total())
    added, expected_added = (np.float64(each) - before for each in (out.total(), expected))
    assert bundles.relative_error(added, expected_added) < 2e-2
    assert bundles.relative_error(kv, np.float64(expected_kv)) < 1e-2
    return out.total()


def test_the_emulated_kernels_compute_the_demos_drafter(pretend_hopper):
    with lanes.emulated():
        check_against_the_definition(with_weights(declare_layer(DEMO_DRAFTER)), 1, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [DEMO_DRAFTER, KIMI_DRAFTER, QWEN3_8B_OF_FOUR])
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (1, 8), (3, 11), (8, 8)])
def test_real_shapes_are_right_and_repeatable(sizes, batch, nodes):
    layer = with_weights(declare_layer(sizes, reads_context=sizes != QWEN3_8B_OF_FOUR))
    first, second = (check_against_the_definition(layer, batch, nodes) for _ in range(2))
    assert (first == second).all()


@pytest.mark.parametrize(("reads_context", "kernels"), [(True, 5), (False, 4)])
def test_every_product_is_a_kernel_of_ours(reads_context, kernels, pretend_hopper):
    layer = with_weights(declare_layer(DEMO_DRAFTER, reads_context=reads_context))
    layer = prepare_weights(layer, make_mesh(1), donate=True)
    assert not any(array.is_deleted() for array in jax.tree.leaves(layer))
    run = jax.jit(partial(fused_gqa.run_where_it_fits, attend=keep_the_queries))
    lowered = run.trace(layer, *make_inputs(128, 1, 8)).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == kernels
    assert "dot_general" not in lowered.as_text()


def test_what_the_kernels_cannot_take_or_were_not_tuned_for_stays_unfused(pretend_hopper):
    def fits(sizes, tokens=1, **options):
        layer = jax.eval_shape(prepared, declare_layer(sizes, **options))
        return fused_gqa.fits(layer, tokens)

    assert fits(KIMI_DRAFTER, 64)
    assert fits(QWEN3_8B_OF_FOUR)
    assert not fits(KIMI_DRAFTER, 65)
    assert not fits(QWEN3_8B)
    assert not fits((576, 9, 3, 64, 1536))
    assert not fits(DEMO_DRAFTER, dtype="float32")
    assert not fits(DEMO_DRAFTER, backend="xla")
    assert not fused_gqa.fits(declare_layer(DEMO_DRAFTER), 1)


@pytest.fixture
def fused_layers(monkeypatch):
    """Call it to run prepared layers on the fused path, by the XLA twins. It returns them."""

    def start():
        layers = []
        monkeypatch.setattr(fused_gqa, "fits", lambda layer, _: layers.append(layer) or True)
        return layers

    return start


@pytest.mark.parametrize("shards", [2, 8])
def test_a_sharded_drafter_proposes_the_same_when_fused(
    shards, load_on, toy_target, toy_drafter, fused_layers
):
    """Eight shards copy its two key-value heads."""
    weights = load_on(shards, toy_target, toy_drafter)
    _, expected = probes.draft_log_probs(weights, [3, 4, 5])
    layers = fused_layers()
    _, log_probs = probes.draft_log_probs(probes.as_on_a_gpu(weights), [3, 4, 5])
    assert len(layers) == toy.DRAFTER["num_hidden_layers"]
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)


def test_a_sharded_dense_target_gives_the_same_logits_when_fused(load_on, tmp_path, fused_layers):
    toy.write_config(tmp_path, toy.LLAMA)
    weights = load_on(2, tmp_path, load_format="dummy")
    token_ids = list(range(3, 14))
    expected = probes.target_logits(weights, token_ids)
    layers = fused_layers()
    logits = probes.target_logits(probes.as_on_a_gpu(weights), token_ids)
    assert len(layers) == toy.LLAMA["num_hidden_layers"]
    np.testing.assert_allclose(logits, expected, atol=1e-4)

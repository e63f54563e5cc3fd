"""The fused layer against `KimiLayer`, which defines it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.fields import Fields
from kdtree_jax.layers import fused, mla
from kdtree_jax.layers.cache import AttentionMetadata
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.dummy import with_random_weights
from kdtree_jax.sharding import make_mesh
from kdtree_jax.targets import read_target_config
from kdtree_jax.targets.kimi import KimiLayer
from tests.support import probes, toy

TOY = toy.TARGET
# The smallest that the kernels take.
SMALL = TOY | {"hidden_size": 128, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128}
SMALL |= {"v_head_dim": 16, "n_routed_experts": 32, "intermediate_size": 128}
# One GPU's share of Kimi K2.6 out of eight, with fewer experts.
KIMI = SMALL | {"hidden_size": 7168, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
KIMI |= {"n_routed_experts": 64, "num_experts_per_tok": 8, "intermediate_size": 2304}


def make_layer(config, dtype, *, dense=False, backend="auto"):
    config = read_target_config(Fields(config, ""))
    layer = KimiLayer(config, Runtime(dtype, kernel_backend=backend), dense=dense)
    return with_random_weights(layer, make_mesh(1))


def prepared(layer):
    return prepare_weights(layer, make_mesh(1))


def make_inputs(config, dtype, batch, nodes):
    """Ragged contexts. The second token is padding."""
    rng = np.random.RandomState(0)
    x, update = jnp.asarray(rng.randn(2, batch, nodes, config["hidden_size"]), dtype)
    pages = jnp.asarray(rng.randn(6, 64, config["kv_lora_rank"] + 64), dtype)
    page_table = rng.randint(0, 6, (batch, 6)).astype(np.int32)
    lengths = rng.randint(0, 6 * 64, batch).astype(np.int32)
    live = np.arange(batch * nodes).reshape(batch, nodes) != 1
    metadata = AttentionMetadata.of_sequence(page_table, lengths, nodes)
    return fused.Stream(x, update), live, pages, metadata


def errors(actual, expected):
    actual, expected = np.float64(actual), np.float64(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(("dense", "interleaved"), [(False, True), (True, False)])
def test_the_twins_compute_the_layer(dense, interleaved):
    layer = make_layer(TOY | {"rope_interleave": interleaved}, "float32", dense=dense)
    stream, *inputs = make_inputs(TOY, "float32", 2, 3)
    expected, expected_kv, _ = layer(stream.total(), *inputs)
    out, kv, _ = fused.run(prepared(layer), stream, *inputs)
    assert errors(out.total(), expected).max() < 1e-5
    assert errors(kv, expected_kv).max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (1, 8), (3, 11), (8, 8)])
def test_kimis_layer_is_right_and_repeatable(batch, nodes, dense):
    layer = make_layer(KIMI, "bfloat16", dense=dense)
    if not dense:  # rounding must not change which experts run
        layer.mlp.gate.e_score_correction_bias.set_value(jnp.arange(64.0) % 8)
    stream, *inputs = make_inputs(KIMI, "bfloat16", batch, nodes)
    expected, expected_kv, _ = layer(stream.total(), *inputs)
    layer = prepared(layer)
    assert fused.fits(layer, batch * nodes)
    (out, kv, _), *repeats = (fused.run(layer, stream, *inputs) for _ in range(5))
    # What the layer adds, since the stream itself would hide an error.
    before = np.float64(stream.total())
    assert errors(np.float64(out.total()) - before, np.float64(expected) - before).max() < 2e-2
    assert errors(kv, expected_kv).max() < 1e-2
    assert all((repeat.total() == out.total()).all() for repeat, _, _ in repeats)


def test_a_layer_is_ten_kernels(pretend_hopper):
    layer = prepared(make_layer(SMALL, "bfloat16"))
    assert fused.fits(layer, 1)
    traced = fused.run.trace(layer, *make_inputs(SMALL, "bfloat16", 1, 1))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 10
    assert "dot_general" not in text


def test_what_the_kernels_cannot_take_stays_unfused(pretend_hopper):
    layer = make_layer(SMALL, "bfloat16")
    assert fused.fits(prepared(layer), 64)
    assert not fused.fits(prepared(layer), 65)
    assert not fused.fits(layer, 1)
    assert not fused.fits(prepared(make_layer(SMALL, "bfloat16", backend="xla")), 1)
    assert not fused.fits(prepared(make_layer(TOY, "float32")), 1)
    layer.mlp.gate.weight.set_value(layer.mlp.gate.weight[...] + 2**-20)
    assert not fused.fits(prepared(layer), 1)


@pytest.mark.parametrize("donate", [False, True])
def test_preparing_changes_no_module_and_frees_only_what_was_donated(donate):
    layer = make_layer(TOY, "float32")
    before = named_parameters(layer)
    after = prepare_weights(layer, make_mesh(1), donate=donate)
    assert named_parameters(layer).keys() == before.keys()
    assert not any(array.is_deleted() for array in jax.tree.leaves(after))
    replaced = before.keys() - named_parameters(after).keys()
    freed = {name for name, weight in before.items() if weight.get_value().is_deleted()}
    assert "self_attn.kv_b_proj.weight" in replaced
    assert freed == (replaced if donate else set())


@pytest.mark.parametrize(
    ("config", "dtype", "tolerance"),
    [(TOY, "float32", 1e-5), pytest.param(KIMI, "bfloat16", 2e-2, marks=pytest.mark.gpu)],
)
def test_expanding_a_prompt_changes_no_tiles_result(config, dtype, tolerance, monkeypatch):
    """Fourteen tiles end a prompt of 1,000 tokens, one starts another, and one is padding."""
    rng, attention = np.random.RandomState(0), make_layer(config, dtype).self_attn
    page_table = np.int32([*[range(16)] * 14, range(16, 32), [99] * 16])
    counts = np.int32([*[64] * 13, 40, 64, 0])
    metadata = AttentionMetadata.of_sequence(
        page_table, np.int32([*range(128, 1000, 64), 0, 0]), 64
    )
    x = jnp.asarray(rng.randn(16, 64, config["hidden_size"]), dtype)
    pages = jnp.asarray(rng.randn(17, 64, config["kv_lora_rank"] + 64), dtype)

    def run(*, expand):
        monkeypatch.setattr(mla, "may_use_mosaic", lambda *_: expand)
        inputs = x, pages, metadata._replace(write_counts=counts)
        out, _, _ = jax.jit(lambda *inputs: attention(*inputs))(*inputs)
        return np.asarray(out)[np.arange(64) < counts[:, None]]

    difference = errors(run(expand=True), run(expand=False))
    assert 0 < difference.max() < tolerance


def test_a_sharded_model_gives_the_same_logits_when_fused(
    load_on, toy_target, toy_drafter, monkeypatch
):
    """On the XLA twins. A causal model gives a prefix the same logits."""
    weights = load_on(2, toy_target, toy_drafter)
    token_ids, fused_layers = list(range(3, 12)), []
    expected = probes.target_logits(weights, token_ids)
    monkeypatch.setattr(fused, "fits", lambda layer, _: fused_layers.append(layer) or True)
    logits = probes.target_logits(probes.as_on_a_gpu(weights), token_ids[:7])
    assert len(fused_layers) == TOY["num_hidden_layers"]
    np.testing.assert_allclose(logits, expected[:7], atol=1e-4)

"""Which kernels a Kimi layer runs, and that they compute what its XLA twins do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.fields import Fields
from kdtree_jax.layers import mla
from kdtree_jax.layers.cache import AttentionMetadata
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import fusing_backend
from kdtree_jax.sharding import make_mesh
from kdtree_jax.targets import read_target_config
from kdtree_jax.targets.kimi import KimiLayer
from tests.support import bundles, layers, probes, toy
from tests.support.layers import prepared, with_weights

TOY = toy.TARGET
# The smallest that the kernels take.
SMALL = TOY | {"hidden_size": 128, "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
SMALL |= {"v_head_dim": 16, "n_routed_experts": 32, "intermediate_size": 128}
# One GPU's share of Kimi K2.6 out of eight, with fewer experts.
KIMI = SMALL | {"hidden_size": 7168, "q_lora_rank": 1536, "v_head_dim": 128}
KIMI |= {"n_routed_experts": 64, "num_experts_per_tok": 8, "intermediate_size": 2304}


def declare_layer(config, dtype="bfloat16", *, dense=False, backend="auto"):
    config = read_target_config(Fields(config, ""))
    return KimiLayer(config, Runtime(dtype, kernel_backend=backend), dense=dense)


def make_inputs(config, dtype, batch, nodes):
    """Ragged contexts. The second token is padding."""
    rng = np.random.RandomState(0)
    pages = jnp.asarray(rng.randn(6, 64, config["kv_lora_rank"] + 64), dtype)
    page_table = rng.randint(0, 6, (batch, 6)).astype(np.int32)
    lengths = rng.randint(0, 6 * 64, batch).astype(np.int32)
    stream = layers.random_stream(batch * nodes, config["hidden_size"], dtype)
    live = np.arange(batch * nodes) != 1
    return stream, live, pages, AttentionMetadata.of_sequence(page_table, lengths, nodes)


def check_against_float32(config, dtype, batch, nodes, *, dense, tolerance):
    """The layer as a GPU holds it, against its twins on the checkpoint's layout."""
    layer = with_weights(declare_layer(config, dtype, dense=dense))
    if not dense:  # rounding must not change which experts run
        experts = config["n_routed_experts"]
        bias = jnp.arange(experts, dtype=jnp.float32) % (experts // config["num_experts_per_tok"])
        layer.mlp.gate.e_score_correction_bias.set_value(bias)
    exact = declare_layer(config, "float32", dense=dense, backend="xla")
    exact = layers.with_weights_of(layer, exact)
    stream, live, pages, metadata = make_inputs(config, dtype, batch, nodes)
    expected, expected_kv, _ = exact(layers.widened(stream), live, jnp.float32(pages), metadata)
    layer = prepared(layer)
    (out, kv, _), *repeats = (layer(stream, live, pages, metadata) for _ in range(5))
    assert layers.error_of_addition(stream, out, expected) < tolerance
    assert bundles.relative_error(kv, np.float64(expected_kv)) < tolerance / 2
    assert all((repeat.total() == out.total()).all() for repeat, _, _ in repeats)
    return layer


def test_joined_weights_give_the_same_without_low_rank_queries():
    config = TOY | {"rope_interleave": False, "q_lora_rank": None}
    check_against_float32(config, "float32", 2, 3, dense=True, tolerance=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (1, 8), (3, 11), (8, 8), (9, 11), (32, 8)])
def test_kimis_layer_is_right_and_repeatable(batch, nodes, dense):
    layer = check_against_float32(KIMI, "bfloat16", batch, nodes, dense=dense, tolerance=2e-2)
    assert fusing_backend(layer) == "auto"


def lowered(layer, batch, nodes):
    inputs = make_inputs(SMALL, "bfloat16", batch, nodes)
    return layers.lowered_for_a_gpu(KimiLayer.__call__, prepared(layer), *inputs)


@pytest.mark.parametrize(("batch", "kernels"), [(1, 9), (64, 13)])
def test_a_round_has_no_product_in_xla(batch, kernels, pretend_hopper):
    """The two norms of the stream are one kernel, launched twice."""
    text = lowered(with_weights(declare_layer(SMALL)), batch, 1)
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert "dot_general" not in text


def test_a_demand_for_mosaic_leaves_many_tokens_products_to_xla(pretend_hopper):
    text = lowered(with_weights(declare_layer(SMALL, backend="mosaic")), 65, 1)
    wanted = "paged_attention", "route", "experts_gate_up", "experts_down", "absorb"
    unwanted = ["norm_project", "wide_project"]
    assert probes.missing_kernels(text, *wanted, *unwanted) == unwanted


def test_what_the_kernels_cannot_take_runs_in_xla(pretend_hopper):
    def backend(config, **options):
        return fusing_backend(declare_layer(config, **options))

    assert backend(SMALL) == "auto"
    assert backend(SMALL, backend="xla") == "xla"
    assert backend(SMALL, dtype="float32") == backend(TOY) == "xla"


@pytest.mark.parametrize("donate", [False, True])
def test_preparing_changes_no_module_and_frees_only_what_was_donated(donate):
    layer = with_weights(declare_layer(TOY, "float32"))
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
    layer = with_weights(declare_layer(config, dtype, dense=True))
    page_table = np.int32([*[range(16)] * 14, range(16, 32), [99] * 16])
    counts = np.int32([*[64] * 13, 40, 64, 0])
    metadata = AttentionMetadata.of_sequence(
        page_table, np.int32([*range(128, 1000, 64), 0, 0]), 64
    )
    stream = layers.random_stream(16 * 64, config["hidden_size"], dtype)
    pages = jnp.asarray(np.random.RandomState(1).randn(17, 64, config["kv_lora_rank"] + 64), dtype)

    def run(*, expand):
        def attend(layer, *inputs):
            return layer.self_attn(layer.input_layernorm, *inputs, "xla")[0].update

        monkeypatch.setattr(mla, "may_use_mosaic", lambda *_: expand)
        out = jax.jit(attend)(layer, stream, pages, metadata._replace(write_counts=counts))
        return np.float64(out)[(np.arange(64) < counts[:, None]).ravel()]

    assert 0 < bundles.relative_error(run(expand=True), run(expand=False)) < tolerance

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from kdtree_jax.fields import Fields
from kdtree_jax.layers import moe
from kdtree_jax.layers.cache import append
from kdtree_jax.layers.embed_head import greedy_tokens, top_log_probs
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.moe import Router
from kdtree_jax.layers.parameter import with_values
from kdtree_jax.layers.runtime import Runtime, per_shard
from kdtree_jax.layers.stream import Stream
from kdtree_jax.loading.locate import locate
from kdtree_jax.sharding import MESH_AXIS, make_mesh
from kdtree_jax.targets import read_target_config
from pallas_kernels.experts import packing
from pallas_kernels.matmul import matmul
from ref import layers as ref_layers
from tests.support import probes, toy


@pytest.fixture(scope="module")
def kimi_attention():
    return read_target_config(locate("preset:kimi-k2.6").config()).attention


def test_yarn_at_kimis_values(kimi_attention):
    frequencies = np.array(kimi_attention.rope.frequencies)[[1, 8, 14, 20, 31]]
    expected = [0.7131111, 0.06687403, 0.004465849, 1.807023e-5, 4.382206e-7]
    np.testing.assert_allclose(frequencies, expected, rtol=1e-6)
    assert kimi_attention.geometry.scale == pytest.approx(0.14467963)
    assert kimi_attention.rope.amplitude == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_angles_are_float32_at_the_last_position(dtype, kimi_attention):
    rope = kimi_attention.rope
    angles = np.float64(np.float32(262_143) * np.float32(rope.frequencies))
    unit_pairs = jnp.tile(jnp.array([1, 0], dtype), 32).reshape(1, 1, 1, 64)
    turned = np.float64(jax.jit(rope.rotate)(unit_pairs, jnp.array([[262_143]]))).ravel()
    expected = np.concatenate([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(turned, expected, atol=4 * float(jnp.finfo(dtype).eps), rtol=0)


def test_both_spellings_of_rope_settings_agree():
    parameters = {k: v for k, v in toy.YARN.items() if k != "type"} | {"rope_type": "yarn"}
    new = toy.TARGET | {"rope_parameters": parameters | {"rope_theta": toy.TARGET["rope_theta"]}}
    del new["rope_scaling"], new["rope_theta"]
    assert read_target_config(Fields(new, "")) == read_target_config(Fields(toy.TARGET, ""))


@pytest.mark.parametrize("layout", [lambda weights: weights, probes.as_on_a_gpu])
def test_the_router_stays_float32_in_a_bfloat16_model(layout, load_on, toy_target, monkeypatch):
    layer = layout(load_on(1, toy_target, dtype="bfloat16")).target.layers[1]
    router = layer.mlp.gate
    tensors = ref_layers.under(toy.target_tensors(), "model.layers.1.mlp.")
    bias = tensors["gate.e_score_correction_bias"]
    np.testing.assert_array_equal(router.e_score_correction_bias[...], bias, strict=True)
    # Signs have a mean square of 1, so this norm passes them on unchanged.
    x = np.random.RandomState(0).choice([-1, 1], (50, toy.HIDDEN)).astype(toy.BF16)
    norm = with_values(
        RMSNorm(toy.HIDDEN, 0, "bfloat16"), {"weight": jnp.ones(toy.HIDDEN, toy.BF16)}
    )
    calls = []
    monkeypatch.setattr(moe, "all_experts", lambda *inputs, backend: calls.append(inputs))
    layer.mlp(norm, Stream(jnp.asarray(x)), jnp.ones(len(x), bool), "xla")
    [(_, ids, weights, *_)] = calls
    scores = ref_layers.sigmoid(ref_layers.linear(np.float64(x), tensors, "gate"))
    np.testing.assert_array_equal(ids, np.argsort(-scores - bias)[:, :2])
    chosen = np.take_along_axis(scores, np.asarray(ids), 1)
    np.testing.assert_allclose(weights, chosen / chosen.sum(1, keepdims=True) * 2.827, rtol=1e-5)


def test_int4_packing():
    levels = np.tile([-8, -1, 0, 1, 2, 3, 4, 7], 4)
    words, scales = jnp.full((1, 4), -54880144), jnp.full((1, 1), 0.5, jnp.bfloat16)
    np.testing.assert_array_equal(packing.dequantize(words, scales, "float32")[0], levels / 2)
    exact = jnp.float32([np.clip(levels, -7, 7) / 4])
    np.testing.assert_array_equal(packing.dequantize(*packing.quantize(exact), "float32"), exact)


@pytest.mark.parametrize(
    ("dtype", "value", "kept_as"),
    [
        ("bfloat16", 1 + 2**-7, "bfloat16"),
        ("bfloat16", 1 + 2**-8, "float32"),
        ("float32", 1, "float32"),
    ],
)
def test_a_router_is_narrowed_only_if_that_rounds_nothing(dtype, value, kept_as):
    router = Router(4, read_target_config(Fields(toy.TARGET, "")).moe, Runtime(dtype))
    router.weight = router.weight.replace(jnp.ones(router.weight.shape).at[1, 2].set(value))
    router.e_score_correction_bias.set_value(jnp.zeros(len(router.weight)))
    router = router.prepared(make_mesh(1))
    assert (router.weight.dtype, float(router.weight[1, 2])) == (kept_as, value)


def test_one_rows_logits_are_not_rounded_to_bfloat16():
    x, weight = (np.random.RandomState(0).randn(*s).astype(toy.BF16) for s in ((1, 1, 64), (9, 64)))
    logits = matmul(jnp.asarray(x), jnp.asarray(weight), jnp.float32)
    np.testing.assert_allclose(logits, np.float64(x) @ np.float64(weight).T, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, toy.BF16])
def test_a_gpus_product_in_parts_is_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, weight = (np.random.RandomState(0).randn(*s, 7168).astype(dtype) for s in ((2, 3), (384,)))
    assert "f32[8,6,384]" in str(jax.make_jaxpr(matmul)(x, weight))
    out, expected = matmul(jnp.asarray(x), jnp.asarray(weight)), np.float64(x) @ weight.T
    assert out.dtype == dtype
    np.testing.assert_allclose(
        np.float64(out), expected, rtol=2**-8 * (dtype != np.float32), atol=2e-3
    )


def test_padding_is_not_embedded(weights):
    embedded = weights.target.embed(jnp.array([-1, 0, toy.VOCAB - 1]))
    assert np.asarray(embedded).any(1).tolist() == [False, True, True]


@pytest.mark.parametrize("shards", [1, 2, 4, 8])
def test_merged_choices_equal_those_over_whole_logits(shards):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    logits = np.float32(np.random.RandomState(0).randint(-3, 1, (6, 2048)))  # ties everywhere
    logits[0, ::2] *= np.where(logits[0, ::2] == 0, -1, 1)  # -0.0 ties with 0.0
    logits[1, :1500] = -np.inf
    logits[3, 2000], logits[4, 7], logits[5] = np.nan, np.inf, -np.inf
    runtime = Runtime(shards=shards)

    def choose(local):
        return greedy_tokens(local, runtime), [top_log_probs(local, k, runtime) for k in (8, 300)]

    split = (PartitionSpec(None, MESH_AXIS),)
    (ids, valid), tops = jax.jit(per_shard(choose, make_mesh(shards), split, PartitionSpec()))(
        logits
    )
    assert valid.tolist() == [True] * 3 + [False] * 3
    assert ids[:3].tolist() == logits[:3].argmax(-1).tolist()
    for log_probs, top_ids in tops:
        order = np.argsort(-logits[:3], kind="stable")[:, : top_ids.shape[1]]
        np.testing.assert_array_equal(top_ids[:3], order)
        expected = np.take_along_axis(probes.log_softmax(logits[:3]), order, 1)
        np.testing.assert_allclose(log_probs[:3], expected, atol=1e-5)


def test_append_writes_past_two_to_the_31_elements():
    pages = 2**31 // (64 * 576) + 2
    rows = jnp.arange(1, 4, dtype=jnp.int8)[None, :, None].repeat(576, 2)
    place = jnp.array([[pages - 2, pages - 1]]), jnp.array([63]), jnp.array([2])
    write = jax.jit(lambda cache: append(cache, rows[None], *place), donate_argnums=0)
    [written] = write((jnp.zeros((pages, 64, 576), jnp.int8),))
    tail = np.asarray(written[-2:]).reshape(128, 576)
    assert tail[62:66].sum(1).tolist() == [0, 576, 2 * 576, 0]
    assert not np.asarray(written[:2]).any()

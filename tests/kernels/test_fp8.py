"""The FP8 cache's rows, and the ops that write and read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import backends, verify_attention
from pallas_kernels.absorb import absorb
from pallas_kernels.attention.latent import latent_attention
from pallas_kernels.attention.mergeable import partial_attention
from pallas_kernels.attention.parts import Part
from pallas_kernels.expanded import expanded_attention
from pallas_kernels.fp8 import rows
from pallas_kernels.write_entries import write_entries
from ref import fixtures, fp8
from ref.fp8_fixtures import fp8_expanded_bundle, with_fp8_cache
from tests.support import bundles

BF16_TOLERANCE = 1e-2
pack = jax.jit(rows.pack, static_argnums=1)
round_entries = jax.jit(rows.round_entries, static_argnums=1)


def arguments(bundle, dtype=jnp.bfloat16):
    arrays = {
        name: jnp.asarray(array, dtype if array.dtype == np.float16 else None)
        for name, array in bundle.items()
        if name not in ("cache", "out", "scale")
    }
    return arrays | {"cache": bundle["cache"].view(np.int16), "scale": float(bundle["scale"])}


def attend(bundle, backend, dtype=jnp.bfloat16, op=verify_attention):
    return op(**arguments(bundle, dtype), value_dim=bundle["out"].shape[-1], backend=backend)


def assert_same_values(actual, expected):
    """XLA may flush the subnormal that a scale's bit makes of a zero."""
    np.testing.assert_allclose(np.float32(actual), expected, rtol=0, atol=2.0**-126)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_writes_are_the_references_bit_for_bit(dtype, lanes_backend):
    bundle = bundles.read("fp8_write_latent")
    entries = pack(jnp.asarray(bundle["entries"], dtype), 512)
    places = bundle["sources"], bundle["pages"], bundle["rows"]
    cache = list(jnp.asarray(bundle["cache"].view(np.int16)))
    written = write_entries(cache, entries, *places, backend=lanes_backend)
    np.testing.assert_array_equal(np.stack(written), bundle["out"].view(np.int16), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_large_values_saturate_and_a_second_rounding_changes_nothing(dtype):
    bundle = bundles.read("fp8_write_latent")
    entries = jnp.asarray(bundle["entries"], dtype)
    rounded = round_entries(entries, 512)
    assert np.isinf(bundle["entries"]).any()
    assert np.isfinite(np.float32(rounded)).all()
    assert abs(rounded[..., :512]).max() == 448
    assert_same_values(rounded, bundle["rounded"])
    assert_same_values(rows.unpack(pack(entries, 512), 512, dtype), bundle["rounded"])
    np.testing.assert_array_equal(pack(rounded, 512), pack(entries, 512))


def test_float32_entries_of_any_size_are_rounded_once():
    rng = np.random.default_rng(0)
    entries = np.float32(rng.normal(size=(4000, 40)) * 2 ** rng.uniform(-14, 6, (4000, 1)))
    packed, rounded = pack(entries, 32), round_entries(entries, 32)
    np.testing.assert_array_equal(packed, fp8.pack(entries, 32))
    np.testing.assert_array_equal(pack(rounded, 32), packed)
    assert bundles.relative_error(rounded[:, :32], entries[:, :32]) < 2**-4
    np.testing.assert_allclose(rounded[:, 32:], entries[:, 32:], rtol=3 * 2**-8)


@pytest.mark.parametrize("gain", [2.0**-12, 1, 2.0**12])
def test_absorb_rounds_new_tokens_as_the_cache_would(gain, lanes_backend):
    bundle = bundles.read("absorb_tree")
    q, compressed, key_up = (jnp.bfloat16(bundle[name]) for name in ("q", "compressed", "key_up"))
    inputs = q, compressed, jnp.bfloat16(bundle["gain"]) * gain, key_up, bundle["turns"]
    plain, rounded = (
        absorb(*inputs, eps=1e-6, interleaved=True, fp8=each, backend=lanes_backend)
        for each in (False, True)
    )
    np.testing.assert_array_equal(rounded.q, plain.q)
    np.testing.assert_array_equal(rounded.new_rows[:, :5], rounded.entries)
    cached = fp8.unpack(fp8.pack(np.float32(rounded.entries), 128), 128)
    assert_same_values(rounded.entries, cached)
    expected = fp8.unpack(fp8.pack(np.float32(plain.entries), 128), 128)
    if lanes_backend == "mosaic":
        assert_same_values(rounded.entries, expected)
    else:  # XLA may skip the rounding to bfloat16 that comes between, and so break ties otherwise
        assert bundles.relative_error(rounded.entries, expected) < 2**-4


@pytest.mark.parametrize("name", bundles.names("fp8_verify"))
def test_attention(name, backend, skip_if_interpreted):
    """Every unused row holds the codes for NaN."""
    if name == "fp8_verify_kimi":
        skip_if_interpreted("interpreting is slow, and the other bundle has more tiles")
    bundle = bundles.read(name)
    assert bundles.relative_error(attend(bundle, backend), bundle["out"]) < BF16_TOLERANCE


@pytest.mark.parametrize("backend", ["mosaic"], indirect=True)
def test_attention_without_wgmma(backend, without_wgmma):
    without_wgmma()
    bundle = bundles.read("fp8_verify_ragged")
    assert bundles.relative_error(attend(bundle, backend), bundle["out"]) < BF16_TOLERANCE


@pytest.mark.parametrize("name", bundles.names("fp8_verify"))
def test_attention_in_float32(name):
    bundle = bundles.read(name)
    assert bundles.relative_error(attend(bundle, "auto", jnp.float32), bundle["out"]) < 1e-5


def test_expanded_attention(backend):
    assert_expands(bundles.read("fp8_expanded_tiles"), backend)


def assert_expands(bundle, backend):
    ours = bundle["starts"] >= 0
    out = np.asarray(expanded_attention(**arguments(bundle), backend=backend))[ours]
    assert bundles.relative_error(out, bundle["out"][ours]) < BF16_TOLERANCE


def test_rows_of_another_latent_or_one_that_the_kernel_cannot_widen_are_refused(pretend_hopper):
    inputs = arguments(bundles.read("fp8_verify_ragged"))
    with pytest.raises(ValueError, match=r"cache must have shape \[pages, 64, 160\]"):
        verify_attention(**inputs, value_dim=64)
    inputs["cache"] = np.zeros((1, 64, 160), np.int16)
    with pytest.raises(backends.BackendError, match="FP8 latent must be a multiple of 128"):
        verify_attention(**inputs, value_dim=64, backend="mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("wgmma", [True, False])
def test_the_kernel_reads_every_code_under_every_scale_exactly(wgmma, without_wgmma):
    """Each request has one cached row and sees nothing else, so its result is that row."""
    if not wgmma:
        without_wgmma()
    codes = np.resize(np.delete(np.arange(256), [127, 255]), 512)
    cache = np.zeros((16, 64, 320), np.uint16)
    cache[:, 0, :256] = codes[:256] + 256 * codes[256:]
    cache[:, 0, 256:260] = np.arange(16)[:, None] >> np.arange(4) & 1
    cache = cache.view(np.int16)
    q = jnp.zeros((16, 1, 8, 576), jnp.bfloat16)
    context = cache, np.arange(16)[:, None], np.ones(16, int), np.zeros((16, 1, 1), bool)
    out = verify_attention(q, q[:, :, 0], *context, scale=1, backend="mosaic")
    np.testing.assert_array_equal(np.float64(out[:, 0, 0]), fp8.unpack(cache[:, 0], 512)[:, :512])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "budget"), [([8191, 1, 4096, 777], 31), ([3000], 200), ([330] * 140, 7)]
)
@pytest.mark.parametrize("wgmma", [True, False])
def test_kimi_sized_problems_are_right_and_repeatable(lengths, budget, wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    rng = np.random.RandomState(0)
    bundle = with_fp8_cache(rng, fixtures.verify_bundle(rng, lengths, budget, 8, 512))
    first, *others = (np.float32(attend(bundle, "mosaic")) for _ in range(5))
    assert bundles.relative_error(first, bundle["out"]) < BF16_TOLERANCE
    assert all((first == other).all() for other in others)


@pytest.mark.gpu
def test_the_fused_layers_and_the_split_caches_attention():
    bundle = bundles.read("fp8_verify_kimi")
    outputs, _ = Part.unpack(attend(bundle, "mosaic", op=partial_attention), jnp.bfloat16)
    assert bundles.relative_error(outputs, bundle["out"]) < BF16_TOLERANCE
    inputs = arguments(bundle)
    inputs["new_rows"] = inputs.pop("tree_kv")
    front = jnp.tile(jnp.eye(128, 512, dtype=jnp.bfloat16), (8, 1, 1))
    values = latent_attention(**inputs, value_up=front, backend="mosaic")
    assert bundles.relative_error(values, bundle["out"][..., :128]) < BF16_TOLERANCE


@pytest.mark.gpu
def test_kimi_sized_tiles_are_expanded():
    starts = [-1, -1, -1, 0, 64, 1984, 2048, 2112]
    assert_expands(fp8_expanded_bundle(np.random.RandomState(0), 2150, starts, 8, 512), "mosaic")

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.mosaic.gpu import core as mosaic_core

from pallas_kernels import backends, verify_attention
from pallas_kernels.attention import grouped_attention
from ref import attention as ref_attention
from ref import fixtures
from tests.support import bundles

BF16_TOLERANCE = 1e-2


def run(bundle, backend, dtype=jnp.bfloat16):
    inputs = {
        name: jnp.asarray(array, dtype if array.dtype == np.float16 else None)
        for name, array in bundle.items()
        if name not in ("out", "scale", "window")
    }
    if "window" in bundle:
        return grouped_attention(**inputs, window=int(bundle["window"]) or None, backend=backend)
    scale, value_dim = float(bundle["scale"]), bundle["out"].shape[-1]
    return verify_attention(**inputs, scale=scale, value_dim=value_dim, backend=backend)


@pytest.mark.parametrize("name", bundles.names("verify") + bundles.names("grouped"))
def test_bundle_in_bfloat16(name, backend):
    """Every unused cache row in these bundles is NaN (pitfall: stale pages)."""
    bundle = bundles.read(name)
    out = run(bundle, backend)
    assert (out.shape, out.dtype) == (bundle["out"].shape, jnp.bfloat16)
    assert bundles.relative_error(out, bundle["out"]) < BF16_TOLERANCE


@pytest.mark.parametrize("name", bundles.names("verify") + bundles.names("grouped"))
@pytest.mark.parametrize("backend", ["mosaic"], indirect=True)
def test_bundle_without_wgmma(name, backend, without_wgmma, skip_if_interpreted):
    if name not in ("verify_kimi_ragged", "grouped_window"):
        skip_if_interpreted("interpreting is slow, and only the two products differ")
    without_wgmma()
    bundle = bundles.read(name)
    assert bundles.relative_error(run(bundle, backend), bundle["out"]) < BF16_TOLERANCE


@pytest.mark.parametrize(("generation", "kilobytes"), [(9, 227), (12, 99)])
def test_kimis_kernel_fits_shared_memory(generation, kilobytes, monkeypatch):
    monkeypatch.setattr(backends, "gpu_generation", lambda: generation)
    sizes, measure = [], mosaic_core._smem_tree_size
    monkeypatch.setattr(
        mosaic_core, "_smem_tree_size", lambda tree: sizes.append(measure(tree)) or sizes[-1]
    )
    bundle = bundles.read("verify_kimi")
    bundle["page_table"] = np.pad(bundle["page_table"], ((0, 0), (0, 1)))  # not lowered before
    jax.jit(lambda: run(bundle, "mosaic")).trace().lower(lowering_platforms=("cuda",))
    assert 64 * 1024 < max(sizes) <= kilobytes * 1024


@pytest.mark.parametrize("name", bundles.names("verify") + bundles.names("grouped"))
def test_bundle_in_float32(name):
    bundle = bundles.read(name)
    assert bundles.relative_error(run(bundle, "auto", jnp.float32), bundle["out"]) < 1e-5


def test_an_empty_row_and_masked_splits_stay_finite(backend):
    bundle = bundles.read("verify_split")
    bundle["lengths"][1] = 0
    bundle["visibility"][1, 3] = False
    out = np.asarray(run(bundle, backend), np.float32)
    assert np.isfinite(out).all()
    assert not out[1, 3].any()
    np.testing.assert_array_equal(out[1, 0, 0], bundle["tree_kv"][1, 0, :64])


def test_a_row_may_see_later_tiles_of_new_rows_or_none(backend):
    bundle = bundles.read("verify_two_tiles")
    bundle["visibility"][0, 0, -1], bundle["visibility"][0, 64:] = True, False
    inputs = {name: array for name, array in bundle.items() if name != "out"}
    expected = ref_attention.verify_attention(**inputs, value_dim=128)
    assert bundles.relative_error(run(bundle, backend), expected) < BF16_TOLERANCE


def test_page_table_entries_past_the_length_are_ignored(backend):
    bundle = bundles.read("verify_plain")
    bundle["page_table"][bundle["page_table"] == 0] = 2**30
    assert bundles.relative_error(run(bundle, backend), bundle["out"]) < BF16_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "budget", "heads"),
    [([8191, 1, 4096, 777], 31, 8), ([3000], 512, 8), ([200] * 140, 7, 8), ([1000], 15, 64)],
)
@pytest.mark.parametrize("wgmma", [True, False])
def test_kimi_sized_problems_are_right_and_repeatable(lengths, budget, heads, wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    bundle = fixtures.verify_bundle(np.random.RandomState(0), lengths, budget, heads, 512)
    first, *others = (np.asarray(run(bundle, "mosaic"), np.float32) for _ in range(5))
    assert bundles.relative_error(first, bundle["out"]) < BF16_TOLERANCE
    assert all((first == other).all() for other in others)


def after_zeros(pages, count):
    """`pages` behind `count` pages of zeros, which on a CPU take no memory."""
    if jax.default_backend() != "cpu":
        return jax.jit(lambda pages: jnp.pad(pages, ((count, 0), (0, 0), (0, 0))))(pages)
    # The system backs such a map only where it is written, and JAX uses it in place.
    memory = mmap.mmap(-1, (count + len(pages)) * pages[0].nbytes, mmap.MAP_PRIVATE)
    padded = np.frombuffer(memory, pages.dtype).reshape(-1, *pages.shape[1:])
    padded[count:] = pages
    cache = jax.device_put(padded, may_alias=True)
    assert cache.unsafe_buffer_pointer() == padded.ctypes.data
    return cache


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("xla", jnp.float32), pytest.param("mosaic", jnp.bfloat16, marks=pytest.mark.gpu)],
)
def test_pages_past_two_to_the_31_elements(backend, dtype):
    bundle = bundles.read("verify_kimi")
    expected, scale = bundle.pop("out"), float(bundle.pop("scale"))
    np.testing.assert_allclose(
        ref_attention.verify_attention(**bundle, scale=scale, value_dim=512), expected, atol=1e-6
    )
    skipped = 2**31 // (64 * 576) + 1
    for name in ("q", "tree_kv", "cache"):
        bundle[name] = jnp.asarray(bundle[name], dtype)
    bundle["cache"] = after_zeros(bundle["cache"], skipped)
    bundle["page_table"] += skipped
    out = verify_attention(**bundle, scale=scale, backend=backend)
    assert bundles.relative_error(out, expected) < BF16_TOLERANCE

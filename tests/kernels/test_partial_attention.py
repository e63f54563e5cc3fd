import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention.mergeable import merge_partials, partial_attention
from ref import fixtures
from ref.attention import verify_log_sums
from tests.support import bundles

BF16_TOLERANCE = 1e-2


def run(bundle, backend, dtype=jnp.bfloat16):
    inputs = {
        name: jnp.asarray(array, dtype if array.dtype == np.float16 else None)
        for name, array in bundle.items()
        if name not in ("out", "scale")
    }
    static = {"scale": float(bundle["scale"]), "value_dim": bundle["out"].shape[-1]}
    return partial_attention(**inputs, **static, backend=backend)


def assert_right(bundle, backend):
    outputs, log_sums = run(bundle, backend)
    expected = verify_log_sums(**{name: array for name, array in bundle.items() if name != "out"})
    assert bundles.relative_error(outputs, bundle["out"]) < BF16_TOLERANCE
    np.testing.assert_allclose(log_sums, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["verify_split", "verify_two_tiles"])
def test_bundle(name, backend):
    assert_right(bundles.read(name), backend)


def test_all_of_kimis_heads_fill_a_tile_for_each_node(backend):
    assert_right(fixtures.verify_bundle(np.random.RandomState(0), [330], 1, 64, 64), backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "budget"), [([32768], 0), ([4096, 0, 77], 7), ([70] * 5, 63)])
@pytest.mark.parametrize("wgmma", [True, False])
def test_one_devices_share_at_kimis_size(lengths, budget, wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    assert_right(
        fixtures.verify_bundle(np.random.RandomState(0), lengths, budget, 64, 512), "mosaic"
    )


def test_the_context_the_tree_and_nothing_merge_into_the_whole(backend):
    bundle = bundles.read("verify_split")
    no_tree = {"visibility": np.zeros_like(bundle["visibility"])}
    no_context = {"lengths": np.zeros_like(bundle["lengths"])}
    parts = [run(bundle | less, backend) for less in (no_tree, no_context, no_tree | no_context)]
    merged = merge_partials(jax.tree.map(lambda *each: jnp.stack(each), *parts))
    assert bundles.relative_error(merged, bundle["out"]) < BF16_TOLERANCE
    assert bundles.relative_error(parts[0].outputs, bundle["out"]) > 2 * BF16_TOLERANCE

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention.mergeable import merge_and_project, partial_attention
from pallas_kernels.attention.parts import Part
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
    outputs, log2_sums = Part.unpack(run(bundle, backend), jnp.bfloat16)
    expected = verify_log_sums(**{name: array for name, array in bundle.items() if name != "out"})
    assert bundles.relative_error(outputs, bundle["out"]) < BF16_TOLERANCE
    np.testing.assert_allclose(log2_sums * np.log(2), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["verify_split", "verify_two_tiles"])
def test_bundle(name, backend):
    assert_right(bundles.read(name), backend)


def by_device(bundle):
    """As the split cache asks: the queries of eight devices, one device after another."""

    def regrouped(array):
        batch, nodes, _, width = array.shape
        by_device = array.reshape(batch, nodes, 8, -1, width).swapaxes(1, 2)
        return by_device.reshape(batch, 8 * nodes, -1, width)

    visibility = np.tile(bundle["visibility"], (1, 8, 1))
    return (
        bundle
        | {name: regrouped(bundle[name]) for name in ("q", "out")}
        | {"visibility": visibility}
    )


@pytest.mark.parametrize("length", [5, 330])
def test_the_queries_of_eight_devices_see_one_tree(length, backend):
    bundle = fixtures.verify_bundle(np.random.RandomState(0), [length], 1, 64, 64)
    assert_right(by_device(bundle), backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "budget"), [([32768], 0), ([4096, 0, 77], 7), ([70] * 5, 63)])
@pytest.mark.parametrize("wgmma", [True, False])
def test_one_devices_share_at_kimis_size(lengths, budget, wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    bundle = fixtures.verify_bundle(np.random.RandomState(0), lengths, budget, 64, 512)
    assert_right(by_device(bundle), "mosaic")


def test_the_context_the_tree_and_nothing_merge_into_the_whole(backend):
    rng = np.random.RandomState(0)
    bundle = fixtures.verify_bundle(rng, [330], 2, 4, 128)
    value_up = rng.randint(-8, 9, (4, 16, 128))
    no_tree = {"visibility": np.zeros_like(bundle["visibility"])}
    no_context = {"lengths": np.zeros_like(bundle["lengths"])}
    parts = [run(bundle | less, backend) for less in (no_tree, no_context, no_tree | no_context)]

    def merged(*parts):
        return merge_and_project(jnp.stack(parts), jnp.bfloat16(value_up), backend=backend)

    expected = np.einsum("bqhc,hdc->bqhd", bundle["out"], value_up)
    assert bundles.relative_error(merged(*parts), expected) < BF16_TOLERANCE
    assert bundles.relative_error(merged(parts[0], *parts[2:] * 2), expected) > 2 * BF16_TOLERANCE
    assert not merged(*parts[2:] * 3).any()


@pytest.mark.parametrize(
    "shape",
    [
        (8, 3, 3, 8, 128),
        (3, 1, 1, 2, 128),
        (16, 3, 6, 1, 128),
        *(pytest.param((8, *rows, 8, 512), marks=pytest.mark.gpu) for rows in [(1, 1), (8, 8)]),
    ],
)
def test_the_parts_of_several_requests_merge(shape, backend):
    rng = np.random.RandomState(0)
    outputs, log_sums = rng.randint(-8, 9, shape), rng.normal(100, 2, shape[:-1])
    value_up = rng.randint(-8, 9, (shape[3], 16, shape[4]))
    weights = np.exp(log_sums - np.logaddexp.reduce(log_sums))
    expected = np.einsum("pbqh,pbqhc,hdc->bqhd", weights, outputs, value_up, optimize=True)
    parts = Part(jnp.bfloat16(outputs), jnp.float32(log_sums / np.log(2))).pack()
    out = merge_and_project(parts, jnp.bfloat16(value_up), backend=backend)
    assert bundles.relative_error(out, expected) < BF16_TOLERANCE

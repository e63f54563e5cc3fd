"""The fused layer's ops, each on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import norm_project as norm_project_op
from pallas_kernels.absorb import absorb
from pallas_kernels.absorb.low_rank import LowRank
from pallas_kernels.attention import latent
from pallas_kernels.attention.merge import Splits
from pallas_kernels.attention.unabsorb import unabsorb
from pallas_kernels.backends import BackendError, Card
from pallas_kernels.norm_project import norm_project
from pallas_kernels.project import project
from pallas_kernels.thin.tiles import Tiles
from pallas_kernels.wide import tiles as wide_tiles
from ref import fused_fixtures
from tests.support import bundles

BF16_TOLERANCE = 1e-2
NORM_RESULTS = "stream", "normed", "product", "activations"


def arguments(bundle, *results):
    def convert(array):
        if array.ndim == 0:
            return array.item()
        return jnp.asarray(array, jnp.bfloat16 if array.dtype == np.float16 else None)

    return {name: convert(array) for name, array in bundle.items() if name not in results}


def assert_close(out, expected, tolerance=BF16_TOLERANCE):
    assert out.shape == expected.shape
    assert bundles.relative_error(out, expected) < tolerance


def check_norm_project(bundle, backend, **options):
    out = norm_project(**arguments(bundle, *NORM_RESULTS), **options, backend=backend)
    results = {name: array for name, array in out._asdict().items() if array is not None}
    assert results.keys() == bundle.keys() & set(NORM_RESULTS)
    for name, array in results.items():
        assert_close(array, bundle[name])
    return out


def check_absorb(bundle, backend):
    inputs = arguments(bundle, "queries", "entries")
    if "q_up" in inputs:
        inputs["q"] = LowRank(inputs.pop("q_gain"), inputs.pop("q_up"))
    out = absorb(**inputs, backend=backend)
    assert_close(out.q, bundle["queries"])
    assert_close(out.entries, bundle["entries"])
    padding = (0, 0), (0, -out.q.shape[1] % 8), (0, 0)
    np.testing.assert_array_equal(out.new_rows, np.pad(out.entries, padding, "edge"))


@pytest.mark.parametrize("name", bundles.names("norm"))
def test_norm_project(name, lanes_backend):
    dtype = jnp.float32 if name == "norm_router" else jnp.bfloat16
    out = check_norm_project(bundles.read(name), lanes_backend, out_dtype=dtype)
    assert out.product is None or out.product.dtype == dtype


@pytest.mark.parametrize("backend", ["mosaic"], indirect=True)
@pytest.mark.parametrize(
    ("name", "tiles"),
    [
        ("norm_one_token", Tiles(rows=2, cluster=2, unroll=2)),
        ("norm_router", Tiles(rows=1, cluster=2, unroll=2, sharing=2)),
        ("norm_gated", Tiles(rows=1, cluster=1, unroll=4, sharing=4)),
    ],
)
def test_other_tiles_give_the_same(name, tiles, lanes_backend, monkeypatch):
    monkeypatch.setattr(norm_project_op, "choose_tiles", lambda *_: tiles)
    check_norm_project(bundles.read(name), lanes_backend)


@pytest.mark.parametrize("name", bundles.names("project"))
def test_project(name, lanes_backend):
    bundle = bundles.read(name)
    assert_close(project(**arguments(bundle, "out"), backend=lanes_backend), bundle["out"])


@pytest.fixture
def wide_backend(backend, monkeypatch):
    """Pallas cannot interpret a read of another block's shared memory."""
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(wide_tiles, "_CLUSTERS", ())
    return backend


@pytest.mark.parametrize("name", bundles.names("wide_norm"))
def test_norm_project_of_many_tokens(name, wide_backend):
    dtype = jnp.float32 if name == "wide_norm_router" else jnp.bfloat16
    check_norm_project(bundles.read(name), wide_backend, out_dtype=dtype)


def test_project_of_many_tokens(wide_backend):
    bundle = bundles.read("wide_project")
    assert_close(project(**arguments(bundle, "out"), backend=wide_backend), bundle["out"])


def test_only_hopper_takes_the_wide_kernel():
    sizes = 64, [2112], 7168
    assert wide_tiles.choose_wide_tiles(*sizes, Card(132, wgmma=True)).cluster > 1
    assert wide_tiles.choose_wide_tiles(*sizes, Card(188, wgmma=False)) is None


@pytest.mark.parametrize("name", bundles.names("absorb"))
def test_absorb(name, lanes_backend):
    check_absorb(bundles.read(name), lanes_backend)


@pytest.mark.parametrize("name", bundles.names("latent"))
def test_latent_attention(name, backend):
    bundle = bundles.read(name)
    assert_close(
        latent.latent_attention(**arguments(bundle, "out"), backend=backend), bundle["out"]
    )


@pytest.mark.parametrize("backend", ["mosaic"], indirect=True)
def test_unabsorb_merges_more_splits_than_it_reads_at_once(lanes_backend):
    rng, count = np.random.RandomState(0), 80
    outputs = np.full((count + 2, 64, 128), np.nan, np.float32)
    log2_sums = np.full(outputs.shape[:2], np.nan, np.float32)
    outputs[1:-1, 0] = rng.randint(-8, 9, (count, 128))
    log2_sums[1:-1, 0] = 200 + np.arange(count) / 16
    value_up = rng.randint(-8, 9, (1, 16, 128))
    splits = Splits(jnp.bfloat16(outputs), log2_sums)
    weights = np.exp2(np.arange(count) / 16)
    expected = value_up[0] @ (weights @ outputs[1:-1, 0]) / weights.sum()
    out = unabsorb(splits, np.int32([[1, count, 0, 0]]), jnp.bfloat16(value_up), batch=1, nodes=1)
    assert_close(out[0, 0, 0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (1, 8), (3, 9), (1, 64), (32, 1), (6, 8)])
def test_kimi_sized_ops(batch, nodes):
    rng, tokens = np.random.RandomState(0), batch * nodes
    for sizes in (7168, 2112, 0, True), (1536, 1536, 0, False), (7168, 384, 256, True):
        check_norm_project(fused_fixtures.norm_project_bundle(rng, tokens, *sizes), "mosaic")
    for sizes in (1024, 7168, 0), (256, 7168, 8):
        bundle = fused_fixtures.project_bundle(rng, tokens, *sizes)
        assert_close(project(**arguments(bundle, "out"), backend="mosaic"), bundle["out"])
    for q_rank in 0, 1536:
        bundle = fused_fixtures.absorb_bundle(rng, batch, nodes, 8, 512, True, q_rank)
        check_absorb(bundle, "mosaic")
    lengths = [12_000, *rng.randint(0, 200, batch - 1)]
    bundle = fused_fixtures.latent_bundle(rng, lengths, nodes, 8, 512, 128)
    out = latent.latent_attention(**arguments(bundle, "out"), backend="mosaic")
    assert_close(out, bundle["out"])


def test_mistakes_are_named(pretend_hopper):
    x, weight = jnp.zeros((65, 128), jnp.bfloat16), jnp.zeros((16, 128), jnp.bfloat16)
    with pytest.raises(BackendError, match="no kernel for 65 tokens"):
        project(x, weight, backend="mosaic")
    with pytest.raises(BackendError, match="rows in multiples of 16"):
        project(x[:1], weight[:8], backend="mosaic")
    for matrix in [weight, weight], jnp.float32(weight):
        with pytest.raises(BackendError, match="each matrix in one block, of x's dtype"):
            norm_project(x[:1], x[0], eps=0, weight=matrix, backend="mosaic")
    with pytest.raises(ValueError, match="needs weight or gate_up"):
        norm_project(x, x[0], eps=0)
    with pytest.raises(ValueError, match="update must have shape"):
        norm_project(x, x[0], eps=0, update=x[:1], weight=weight)

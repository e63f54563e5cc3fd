import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import expanded
from ref import fused_fixtures
from tests.support import bundles


def check(bundle, backend):
    inputs = {
        name: jnp.asarray(array, jnp.bfloat16 if array.dtype == np.float16 else None)
        for name, array in bundle.items()
        if name not in ("out", "scale")
    }
    out = expanded.expanded_attention(**inputs, scale=float(bundle["scale"]), backend=backend)
    ours = bundle["starts"] >= 0
    assert bundles.relative_error(np.asarray(out)[ours], bundle["out"][ours]) < 1e-2
    return np.asarray(out)[ours]


@pytest.mark.parametrize("name", bundles.names("expanded"))
def test_bundle(name, backend):
    """Page 0 is NaN, and so are the last page's unused rows."""
    check(bundles.read(name), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("idle_tiles", [0, 60])
def test_kimi_sized_tiles_are_right_and_repeatable(idle_tiles):
    """Few tiles split their context, here at key 2,048, which two of them do not reach."""
    starts = [-1, -1, -1, 0, 1984, 2048, 64, 2112, *[-1] * idle_tiles]
    bundle = fused_fixtures.expanded_bundle(np.random.RandomState(0), 2150, starts, 8, 512)
    first, *others = (check(bundle, "mosaic") for _ in range(4))
    assert all((first == other).all() for other in others)


def test_splits_merge_to_the_whole_context(backend, monkeypatch):
    """At two pages each, the first tile sees nothing of two splits, and five splits are empty."""
    monkeypatch.setattr(expanded.mosaic, "_LEAST_PAGES_A_SPLIT", 2)
    check(fused_fixtures.expanded_bundle(np.random.RandomState(1), 270, [64, 256], 1, 128), backend)


def test_the_longest_prompt_is_found_by_its_pages(monkeypatch):
    """Tile 0 shares a first page with it, and tile 4 is padding."""
    page_table = jnp.int32([[5, 9, 99, 99], *[[5, 6, 7, 99]] * 2, [8, 99, 99, 99], [5, 6, 7, 99]])
    tiles = page_table, jnp.int32([64, 64, 128, 0, 0]), jnp.int32([64, 64, 10, 64, 0])
    monkeypatch.setattr(expanded, "LEAST_TILES", 2)
    pages, length, starts = expanded.longest_prompt(*tiles, values_a_token=1)
    assert (pages.tolist(), length, starts.tolist()) == ([5, 6, 7, 0], 138, [-1, 64, 128, -1, -1])

    too_long = expanded.longest_prompt(*tiles, values_a_token=2**29 // 128)
    monkeypatch.setattr(expanded, "LEAST_TILES", 3)
    too_few = expanded.longest_prompt(*tiles, values_a_token=1)
    for prompt in too_long, too_few:
        assert (prompt.length, prompt.starts.tolist()) == (0, [-1] * 5)

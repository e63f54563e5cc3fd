"""Loading as on a GPU, where weights are rearranged while they arrive."""

import jax
import numpy as np
import pytest

from kdtree_jax import load
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.prepare import fill_and_prepare, prepare_weights
from kdtree_jax.loading import transfer
from tests.support import commands

RELEASED = commands.ROOT / "tests" / "released" / "0.1.0"


@pytest.fixture(params=["safetensors", "converted", "dummy"])
def load_toys(request, toy_target, toy_drafter, monkeypatch):
    models = toy_target, toy_drafter
    if request.param != "safetensors":  # these have few shapes, and each random one is a compile
        models = RELEASED / "target", RELEASED / "drafter"
    options = {"load_format": "dummy"} if request.param == "dummy" else {}

    def load_toys(*, on_gpu):
        monkeypatch.setattr(transfer, "is_gpu", lambda mesh: on_gpu)
        return load(*models, dtype="bfloat16", **options)

    return load_toys


def test_it_equals_preparing_after_loading(load_toys):
    plain = load_toys(on_gpu=False)
    expected = prepare_weights(plain, plain.mesh)
    loaded = load_toys(on_gpu=True)
    assert jax.tree.structure(loaded) == jax.tree.structure(expected) != jax.tree.structure(plain)
    for ours, theirs in zip(*map(jax.tree.leaves, (loaded, expected)), strict=True):
        assert ours.sharding == theirs.sharding
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_layers_old_arrays_are_freed_before_the_next_layer_arrives(load_toys, monkeypatch):
    """Otherwise each leaves a hole between arrays that stay, and a full card cannot prefill."""
    waiting = []  # at each arrival, how many modules hold arrays that they will give up

    def fill_watched(model, arrays, mesh):
        came = {}
        held = []

        def watched():
            for name, array in arrays:
                came[name] = array
                held.append({each for each in came if not came[each].is_deleted()})
                yield name, array

        prepared = fill_and_prepare(model, watched(), mesh)
        replaced = came.keys() - named_parameters(prepared).keys()
        assert all(came[name].is_deleted() for name in replaced)
        waiting.extend(len({name.rsplit(".", 2)[0] for name in each & replaced}) for each in held)
        return prepared

    monkeypatch.setattr(transfer, "fill_and_prepare", fill_watched)
    load_toys(on_gpu=True)
    assert max(waiting) == 1

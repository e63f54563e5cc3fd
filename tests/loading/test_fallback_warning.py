import warnings

import pytest

from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from pallas_kernels import backends


def warnings_of(**options):
    blueprint = Blueprint.read(Options(**{"tensor_parallel_size": 1} | options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        blueprint.warn_of_slow_ops()
    return [str(warning.message) for warning in caught]


def test_a_gpu_that_falls_back_to_xla_says_why(monkeypatch):
    monkeypatch.setattr(backends, "gpu_generation", lambda: 8)
    messages = warnings_of(dtype="bfloat16")
    assert [message.split()[0] for message in messages] == [
        "verify_attention",
        "routed_experts",
        "grouped_attention",
    ]
    assert all(message.endswith("has compute capability 8.x") for message in messages)


@pytest.mark.parametrize(
    ("generation", "options"),
    [(9, {"dtype": "bfloat16"}), (8, {"kernel_backend": "xla"}), (None, {})],
    ids=["kernels", "asked for", "no GPU"],
)
def test_nothing_else_warns(generation, options, monkeypatch):
    monkeypatch.setattr(backends, "gpu_generation", lambda: generation)
    assert warnings_of(**options) == []


def test_loading_warns(toy_target, pretend_hopper):
    blueprint = Blueprint.read(Options(model=toy_target, tensor_parallel_size=1, dtype="float32"))
    with pytest.warns(UserWarning, match="runs in XLA.*it takes bfloat16, not float32"):
        blueprint.load()

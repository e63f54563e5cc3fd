import jax
import numpy as np
import pytest

from pallas_kernels.route import route
from tests.support import bundles


def run(bundle, backend):
    settings = {"normalize": bool(bundle["normalize"]), "scaling": float(bundle["scaling"])}
    inputs = bundle["logits"], bundle["bias"], bundle["live"]
    return route(*inputs, topk=bundle["weights"].shape[1], **settings, backend=backend)


@pytest.mark.parametrize("name", bundles.names("route"))
def test_bundle(name, backend):
    bundle = bundles.read(name)
    expert_ids, weights = run(bundle, backend)
    np.testing.assert_array_equal(expert_ids, bundle["expert_ids"], strict=True)
    np.testing.assert_allclose(weights, bundle["weights"], rtol=0, atol=2e-6)


def test_a_broken_token_gets_real_experts_and_nan_weights(backend):
    bundle = bundles.read("route_small")
    bundle["logits"][0] = np.nan
    expert_ids, weights = run(bundle, backend)
    assert set(expert_ids[0].tolist()) <= set(range(bundle["logits"].shape[1]))
    assert np.isnan(weights[0]).all()


def test_each_token_may_have_its_own_bias(backend):
    bundle = bundles.read("route_small")
    allowed = np.arange(6) % 2 == np.arange(5)[:, None] % 2
    bundle["bias"] = np.where(allowed, bundle["bias"], -np.inf).astype(np.float32)
    expert_ids, _ = run(bundle, backend)
    assert np.sort(expert_ids)[2:].tolist() == [[0, 2, 4], [1, 3, 5], [0, 2, 4]]


def test_kimis_router_lowers_for_cuda(pretend_hopper):
    traced = jax.jit(lambda: run(bundles.read("route_kimi"), "mosaic")).trace()
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("call @mosaic_gpu") == 1

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.experts import Packed, all_experts, members, routed_experts, sorting, xla
from ref import experts as ref_experts
from ref import fixtures
from tests.support import bundles

BF16_TOLERANCE = 1e-2


def arguments(bundle, dtype=jnp.bfloat16):
    def packed(name):
        scales = jnp.asarray(bundle[f"{name}_proj.weight_scale"], jnp.bfloat16)
        return Packed(jnp.asarray(bundle[f"{name}_proj.weight_packed"]), scales)

    routing = bundle["expert_ids"], bundle["routing_weights"]
    return jnp.asarray(bundle["x"], dtype), *routing, *map(packed, ("gate", "up", "down"))


def assert_close(out, bundle, tolerance=BF16_TOLERANCE):
    routed = (bundle["expert_ids"] >= 0).any(1)
    assert (out.shape, out.dtype) == (bundle["out"].shape, jnp.float32)
    out = np.asarray(out)
    assert bundles.relative_error(out[routed], bundle["out"][routed]) < tolerance
    assert not out[~routed].any()


@pytest.mark.parametrize("name", bundles.names("experts"))
def test_bundle_in_bfloat16(name, lanes_backend):
    """The scales of every expert that no token chose are NaN in these bundles."""
    bundle = bundles.read(name)
    assert_close(routed_experts(*arguments(bundle), backend=lanes_backend), bundle)


@pytest.mark.parametrize("name", ["experts_few", "experts_crowded"])
def test_bundle_in_float32_and_in_batches(name, monkeypatch):
    bundle = bundles.read(name)
    monkeypatch.setattr(xla, "_MAX_UNPACKED_VALUES", 4 * 3 * 128 * 128)
    assert_close(routed_experts(*arguments(bundle, jnp.float32)), bundle, 1e-5)


def check_all_experts(bundle, backend):
    shared = (jnp.bfloat16(bundle[name]) for name in ("shared_activations", "shared_down"))
    out = all_experts(*arguments(bundle), *shared, backend=backend)
    assert (out.shape, out.dtype) == (bundle["out"].shape, jnp.bfloat16)
    assert bundles.relative_error(out, bundle["out"]) < BF16_TOLERANCE


@pytest.mark.parametrize("name", bundles.names("all_experts"))
def test_with_the_shared_expert(name, lanes_backend):
    check_all_experts(bundles.read(name), lanes_backend)


def test_a_single_token_of_padding_gets_only_the_shared_expert(lanes_backend):
    bundle = bundles.read("all_experts_one_token")
    bundle["expert_ids"][:] = -1
    bundle["out"] = np.float64(bundle["shared_activations"]) @ bundle["shared_down"].T
    check_all_experts(bundle, lanes_backend)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 33])
def test_kimi_sized_experts_with_the_shared_one(tokens):
    rng = np.random.RandomState(0)
    check_all_experts(fixtures.all_experts_bundle(rng, 256, tokens, 8, 12, 7168, 256), "mosaic")


def test_tokens_in_several_spans(lanes_backend, monkeypatch):
    monkeypatch.setattr(members, "_MAX_SPAN_TOKENS", 16)
    bundle = fixtures.experts_bundle(np.random.RandomState(0), 21, 2, 3, 128, 128)
    assert_close(routed_experts(*arguments(bundle), backend=lanes_backend), bundle)


@pytest.mark.parametrize("exponent", [-60, 20])
def test_scales_far_from_one(exponent, lanes_backend):
    bundle = bundles.read("experts_few")
    *others, down = arguments(bundle)
    down = down._replace(scales=down.scales * 2.0**exponent)
    assert_close(routed_experts(*others, down, backend=lanes_backend) / 2.0**exponent, bundle)


def with_ids(expert_ids, experts, hidden, width):
    rng, (tokens, per_token) = np.random.RandomState(0), expert_ids.shape
    bundle = fixtures.experts_bundle(rng, tokens, experts - 1, experts, hidden, width)
    bundle["expert_ids"] = expert_ids.astype(np.int32)
    bundle["routing_weights"] = bundle["routing_weights"][:, :per_token]
    stacked = {name: array for name, array in bundle.items() if "_proj." in name}
    out = ref_experts.routed_experts(bundle["x"], expert_ids, bundle["routing_weights"], stacked)
    return bundle | {"out": out}


@pytest.mark.parametrize(
    ("hidden", "width", "counts"),
    [
        (128, 128, (5, 20, 35)),
        (128, 128, (16, 17, 24, 25, 41)),
        (256, 256, (3, 9, 17)),
        (512, 256, (16, 17, 0, 24, 25)),
        (256, 256, (130, 1, 48)),
        (256, 256, (20, 60, 75, 85, 96, 100)),
    ],
    ids=["mma", "mma-more", "staged-few", "staged", "staged-crowded", "staged-largest"],
)
def test_experts_with_few_and_with_many_tokens(hidden, width, counts, lanes_backend):
    """The counts reach several of a kernel's bodies, and the largest needs a second batch."""
    expert_ids = np.repeat(np.arange(1, len(counts) + 1), counts)[:, None]
    bundle = with_ids(expert_ids, 7, hidden, width)
    assert_close(routed_experts(*arguments(bundle), backend=lanes_backend), bundle)


@pytest.mark.parametrize("slots", [8, 16])
def test_sorting_puts_each_choice_in_one_batch_of_its_expert(slots, lanes_backend):
    """Ids out of range are in none, and a repeated id leaves no batch unwritten."""
    if lanes_backend == "xla":
        pytest.skip("XLA's experts have no such step")
    rng, experts = np.random.RandomState(0), 5
    expert_ids = np.array([rng.permutation([-9, -1, 0, 1, 3, 4, 5, 99])[:4] for _ in range(600)])
    expert_ids[:40] = 1
    order = sorting.sort(jnp.zeros((600, 128), jnp.bfloat16), jnp.int32(expert_ids), experts, slots)
    members, listed = np.ravel(order.members), []
    for start, count in np.asarray(order.batches):
        assert -(2**20) < count <= slots
        choices = members[start : start + max(count, 0)]
        assert (expert_ids.flat[choices] == start // 600).all()
        listed += list(choices)
    wanted = (expert_ids >= 0) & (expert_ids < experts)
    wanted[:40, :-1] = False
    assert sorted(listed) == list(np.flatnonzero(wanted))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts"),
    [(1, 12), (3, 32), (8, 12), (60, 12), (300, 12), (5000, 9)],
)
def test_kimi_sized_experts_are_right_and_repeatable(tokens, experts):
    hidden = 7168 if tokens < 1000 else 512
    bundle = fixtures.experts_bundle(np.random.RandomState(0), tokens, 8, experts, hidden, 256)
    first, *others = (routed_experts(*arguments(bundle), backend="mosaic") for _ in range(5))
    assert_close(first, bundle)
    assert all((first == other).all() for other in others)


def shapes(tokens, experts, hidden=7168, width=256):
    def packed(rows, columns):
        return Packed(
            jax.ShapeDtypeStruct((experts, rows, columns // 8), jnp.int32),
            jax.ShapeDtypeStruct((experts, rows, columns // 32), jnp.bfloat16),
        )

    return (
        jax.ShapeDtypeStruct((tokens, hidden), jnp.bfloat16),
        *(jax.ShapeDtypeStruct((tokens, 8), dtype) for dtype in (jnp.int32, jnp.float32)),
        *(packed(width, hidden), packed(width, hidden), packed(hidden, width)),
    )


def test_a_few_tokens_cost_xla_the_same_however_many_experts_there_are():
    def flops(experts):
        run = jax.jit(lambda *inputs: routed_experts(*inputs, backend="xla"))
        return run.lower(*shapes(1, experts, 64, 32)).compile().cost_analysis()["flops"]

    assert flops(384) < 1.1 * flops(8)


@pytest.mark.parametrize(("tokens", "kernels"), [(1, 2), (8, 2), (2048, 3)])
def test_kimis_shard_lowers_to_cuda_kernels(tokens, kernels, pretend_hopper):
    traced = jax.jit(routed_experts).trace(*shapes(tokens, 384))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("call @mosaic_gpu") == kernels


def test_mistakes_are_named(pretend_hopper):
    *routing, gate, up, down = shapes(1, 8)
    with pytest.raises(ValueError, match=r"down\.words must have shape"):
        jax.eval_shape(routed_experts, *routing, gate, up, up)
    with pytest.raises(TypeError, match="up must be Packed"):
        jax.eval_shape(routed_experts, *routing, gate, up.words, down)
    with pytest.raises(ValueError, match="width 32 must be multiples of 128"):
        jax.eval_shape(lambda *x: routed_experts(*x, backend="mosaic"), *shapes(1, 8, 128, 32))

"""Build, verify and accept together, inside a user's own JAX transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels import accept_tree, backends, build_tree, verify_attention
from ref import accept, attention, fixtures, tree

# JAX only warns if a transformation traces the builder's float64 again with x64 off.
pytestmark = pytest.mark.filterwarnings("error:Explicitly requested dtype")

BUDGET, WIDTH, VALUE_DIM, SCALE, VOCABULARY = 11, 128, 64, 0.2, 3


@pytest.fixture(scope="module")
def case():
    """A one-layer 'model' whose next token is the largest of its first attention outputs."""
    rng = np.random.RandomState(5)
    inputs = fixtures.draft_candidates(rng, 2, 4, VOCABULARY) | fixtures.paged_cache(
        rng, [3, 70], WIDTH
    )
    inputs["top_token_ids"] = inputs["top_token_ids"].argsort().astype(np.int32)
    inputs["root_token_ids"] %= VOCABULARY
    inputs["embedding"] = fixtures.bfloat16_values(rng, 2, VOCABULARY, WIDTH)

    drafted = tree.build_tree(*(inputs[name] for name in list(inputs)[:3]), BUDGET)
    rows = np.take_along_axis(inputs["embedding"], drafted.node_token_ids[..., None], 1)
    context = inputs["cache"], inputs["page_table"], inputs["lengths"], drafted.visibility
    logits = attention.verify_attention(rows[:, :, None], rows, *context, SCALE, VALUE_DIM)
    logits = logits[:, :, 0, :VOCABULARY]
    assert np.diff(np.sort(logits))[..., -1].min() > 0.05, "rounding must not decide a token"
    expected = accept.accept_tree(drafted, logits.argmax(-1))
    assert expected.accept_len.max() > 2
    return inputs, expected


def one_round(backend, inputs):
    drafted = build_tree(
        inputs["top_log_probs"],
        inputs["top_token_ids"],
        inputs["root_token_ids"],
        budget=BUDGET,
        backend=backend,
    )
    embedding, cache = (inputs[name].astype(jnp.bfloat16) for name in ("embedding", "cache"))
    rows = jnp.take_along_axis(embedding, drafted.node_token_ids[..., None], 1)
    context = cache, inputs["page_table"], inputs["lengths"], drafted.visibility
    out = verify_attention(
        rows[:, :, None], rows, *context, scale=SCALE, value_dim=VALUE_DIM, backend=backend
    )
    return accept_tree(drafted, out[:, :, 0, :VOCABULARY].argmax(-1), backend=backend)


def second_of_two(mapped, inputs):
    twice = jax.tree.map(lambda x: jnp.stack([x, x]), inputs)
    return jax.tree.map(lambda x: x[1], mapped(twice))


def in_scan(function):
    return partial(second_of_two, partial(lax.map, function))


def in_vmap(function):
    return partial(second_of_two, jax.vmap(jax.jit(function)))


def in_shard_map(function, devices=2):
    def mapped(inputs):
        mesh = Mesh(np.array(jax.devices()[:devices]), ("batch",))
        specs = dict.fromkeys(inputs, PartitionSpec("batch")) | {"cache": PartitionSpec()}
        return jax.shard_map(
            function, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec("batch")
        )(inputs)

    return mapped


# The tests put each under `jax.jit` too.
WRAPPERS = {"scan": in_scan, "vmap": in_vmap, "shard_map": in_shard_map}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_round_matches_the_reference(case, wrapper, x64, backend, set_x64, skip_if_interpreted):
    if wrapper == "shard_map" or not x64:
        skip_if_interpreted("the interpreter needs x64 and no shard_map; the next test lowers this")
    inputs, expected = case
    set_x64(x64)
    accepted = jax.jit(WRAPPERS[wrapper](partial(one_round, backend)))(inputs)
    for ours, theirs in zip(accepted, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_round_lowers_to_three_cuda_kernels_or_four_for_a_long_context(
    case, wrapper, x64, pretend_hopper
):
    """The fourth merges attention's splits."""
    long = x64 and wrapper == "shard_map"
    inputs = case[0] | {"page_table": np.pad(case[0]["page_table"], ((0, 0), (0, 9 * long)))}
    with jax.enable_x64(x64):
        traced = jax.jit(WRAPPERS[wrapper](partial(one_round, "auto"))).trace(inputs)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == (4 if long else 3)


def test_a_named_back_end_never_falls_back(case, monkeypatch):
    monkeypatch.setattr(backends, "gpu_generation", lambda: None)
    with pytest.raises(backends.BackendError, match="build_tree: JAX found no NVIDIA GPU"):
        one_round("mosaic", case[0])
    monkeypatch.setattr(backends, "gpu_generation", lambda: 8)
    with pytest.raises(backends.BackendError, match="it needs a Hopper GPU or later"):
        jax.eval_shape(partial(one_round, "mosaic"), case[0])

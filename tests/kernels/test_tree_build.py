import jax
import numpy as np
import pytest

from pallas_kernels import build_tree
from ref import fixtures
from ref import tree as ref_tree
from tests.support import bundles

INPUTS = ("top_log_probs", "top_token_ids", "root_token_ids")


@pytest.mark.parametrize("name", bundles.names("tree"))
def test_bundle_is_bit_exact(name, backend, set_x64):
    bundle = bundles.read(name)
    set_x64(True)
    tree = build_tree(*map(bundle.get, INPUTS), budget=bundle["meta"][0], backend=backend)
    bundles.assert_same_bits(tree, fixtures.tree_of(bundle))


@pytest.mark.parametrize("name", bundles.names("conditioned"))
def test_conditioned_bundle_is_bit_exact(name, backend, set_x64):
    bundle = bundles.read(name)
    set_x64(True)
    options = {"budget": bundle["meta"][0], "child_rows": bundle["child_rows"]}
    tree = build_tree(*map(bundle.get, INPUTS), **options, backend=backend)
    bundles.assert_same_bits(tree, fixtures.tree_of(bundle))


def test_a_child_row_may_be_any_integer(backend, set_x64):
    """One outside the table means no children, and an earlier one makes a tree with no end."""
    rng = np.random.RandomState(0)
    inputs = fixtures.conditioned_candidates(rng, 4, 7, 7, 7)
    choices = np.int32([-(2**31), -2, 0, 1, 2, 42, 43, 1025, 2**31 - 1])
    inputs["child_rows"] = rng.choice(choices, inputs["child_rows"].shape)
    set_x64(True)
    tree = build_tree(budget=7, backend=backend, **inputs)
    bundles.assert_same_bits(tree, ref_tree.build_tree(budget=7, **inputs))


def test_without_x64_the_search_is_still_float64(backend, skip_if_interpreted):
    skip_if_interpreted("the interpreter has no float64 without x64")
    # In float32, -1 - 2^-30 would tie with -1, and insertion order would put token 20 first.
    log_probs = np.array([[[-0.5, -1], [-(2**-30), -0.5]]], np.float32)
    inputs = log_probs, np.array([[[10, 11], [20, 21]]], np.int32), np.array([1], np.int32)
    expected = ref_tree.build_tree(*inputs, budget=6)
    assert len(set(expected.logw[0])) > len(set(expected.logw[0].astype(np.float32)))
    tree = jax.jit(lambda *inputs: build_tree(*inputs, budget=6, backend=backend))(*inputs)
    bundles.assert_same_bits(tree, expected._replace(logw=expected.logw.astype(np.float32)))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("kind", ["smooth", "ties", "non_finite"])
def test_random_candidates_of_very_different_sizes(kind, backend, set_x64):
    rng = np.random.RandomState(0)
    inputs = fixtures.draft_candidates(rng, 4, 6, 5, kind)
    # Sums of these round in float64, so the order of operations shows.
    inputs["top_log_probs"] *= 10 ** rng.uniform(-12, 3, (4, 6, 1)).astype(np.float32)
    set_x64(True)
    tree = build_tree(budget=40, backend=backend, **inputs)
    bundles.assert_same_bits(tree, ref_tree.build_tree(budget=40, **inputs))

"""Holds the reference itself to brute force."""

import itertools

import numpy as np
import pytest

from ref.accept import accept_tree
from ref.fixtures import conditioned_candidates, draft_candidates
from ref.tree import build_tree


def random_case(seed, kind):
    rng = np.random.RandomState(seed)
    depth, topk, budget = rng.randint(1, 5), rng.randint(1, 5), rng.randint(0, 60)
    inputs = draft_candidates(rng, 1, depth, topk, kind)
    return rng, inputs, budget, build_tree(budget=budget, **inputs)


def every_prefix(inputs):
    """Maps each token sequence to its summed log-probability."""
    log_probs, token_ids = inputs["top_log_probs"][0].astype(float), inputs["top_token_ids"][0]
    depth, topk = log_probs.shape
    return {
        tuple(token_ids[range(length), ranks]): log_probs[range(length), ranks].sum()
        for length in range(1, depth + 1)
        for ranks in itertools.product(range(topk), repeat=length)
    }


def ancestry(tree, node):
    return [] if node < 0 else [*ancestry(tree, tree.parents[0, node]), node]


def prefixes(tree):
    paths = (ancestry(tree, node)[1:] for node in range(1, tree.actual[0]))
    return [tuple(tree.node_token_ids[0, path]) for path in paths]


@pytest.mark.parametrize("kind", ["smooth", "ties", "flat"])
def test_nodes_are_the_likeliest_prefixes_in_order(kind):
    for seed in range(100):
        _, inputs, budget, tree = random_case(seed, kind)
        scores, chosen = every_prefix(inputs), prefixes(tree)
        best = sorted(scores.values(), reverse=True)[:budget]
        assert len(set(chosen)) == len(chosen) == len(best)
        np.testing.assert_allclose([scores[prefix] for prefix in chosen], best, atol=1e-12)
        np.testing.assert_allclose(tree.logw[0, 1 : tree.actual[0]], best, atol=1e-12)


@pytest.mark.parametrize("kind", ["smooth", "ties", "non_finite"])
def test_structure_follows_from_the_parents(kind):
    for seed in range(100):
        _, inputs, budget, tree = random_case(seed, kind)
        for node in range(budget + 1):
            path = ancestry(tree, node)
            assert list(np.flatnonzero(tree.visibility[0, node])) == path
            assert tree.node_depths[0, node] == len(path) - 1
            assert np.isfinite(tree.logw[0, node]) == (node < tree.actual[0])

            children, child = [], tree.next_token[0, node]
            while child >= 0:
                children.append(child)
                child = tree.next_sibling[0, child]
            assert children == list(np.flatnonzero(tree.parents[0] == node))
            if children:
                by_rank = inputs["top_token_ids"][0, len(path) - 1, : len(children)]
                assert list(tree.node_token_ids[0, children]) == list(by_rank)


def every_conditioned_prefix(inputs, row=0, prefix=(), score=0.0):
    """Yields token sequences and their scores. A broken value ends its row, as documented."""
    tables = (inputs[name][0, row] for name in ("top_log_probs", "top_token_ids", "child_rows"))
    for log_prob, token, below in zip(*tables, strict=True):
        if not np.isfinite(log_prob):
            return
        node = (*prefix, token), score + float(log_prob)
        yield node
        if below >= 0:
            yield from every_conditioned_prefix(inputs, below, *node)


@pytest.mark.parametrize("kind", ["smooth", "ties", "flat", "non_finite"])
def test_conditioned_nodes_are_the_likeliest_prefixes_in_order(kind):
    sizes = set()
    for seed in range(200):
        rng = np.random.RandomState(seed)
        batch = conditioned_candidates(rng, 2, *rng.randint(1, 5, 3), kind)
        inputs = {name: array[1:] for name, array in batch.items()}  # the first may have no root
        budget = rng.randint(0, 60)
        tree = build_tree(budget=budget, **inputs)
        scores, chosen = dict(every_conditioned_prefix(inputs)), prefixes(tree)
        best = sorted(scores.values(), reverse=True)[:budget]
        assert len(set(chosen)) == len(chosen) == len(best)
        np.testing.assert_allclose([scores[prefix] for prefix in chosen], best, atol=1e-12)
        np.testing.assert_allclose(tree.logw[0, 1 : tree.actual[0]], best, atol=1e-12)
        assert tree.node_depths[0, 1 : tree.actual[0]].tolist() == list(map(len, chosen))
        sizes.add(len(chosen))
    assert len(sizes) > 20


def test_equal_keys_pop_in_insertion_order_with_the_sibling_first():
    token_ids = np.array([[[10, 11], [20, 21]]])
    tree = build_tree(np.zeros((1, 2, 2), np.float32), token_ids, np.array([7]), budget=7)
    assert tree.node_token_ids.tolist() == [[7, 10, 11, 20, 20, 21, 21, -1]]
    assert tree.parents.tolist() == [[-1, 0, 0, 1, 2, 1, 2, -1]]


def test_accept_finds_the_longest_prefix_of_the_targets_text():
    for seed in range(200):
        rng, inputs, _, tree = random_case(seed, "smooth")
        text = [*(rng.choice(row) for row in inputs["top_token_ids"][0]), 1234]
        accepted = accept_tree(tree, np.array(text)[tree.node_depths])
        right = [prefix for prefix in [(), *prefixes(tree)] if list(prefix) == text[: len(prefix)]]
        length = max(map(len, right)) + 1
        assert accepted.accept_len[0] == accepted.commit_len[0] == length
        assert list(accepted.proposed[0, :length]) == text[:length]
        path = accepted.accepted_path[0]
        assert list(path[:length]) == ancestry(tree, path[length - 1])
        assert (path[length:] == -1).all() and (accepted.proposed[0, length:] == -1).all()

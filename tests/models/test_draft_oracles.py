"""DSpark, DFlash2 and the `speculators` format, against the packages that train them.

The toy's taps, RoPE and windows are unlike its target's, and its prompt takes two prefill chunks.
"""

import heapq
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from ref.tree import build_tree
from tests.support import conditioned, draft_oracles, oracles, probes, toy

TOLERANCE = 1e-4
TOKENS = toy.prompt(150)
BUDGET = 7
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2}

pytestmark = pytest.mark.filterwarnings("error::UserWarning:kdtree_jax")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return oracles.transformers_dense(toy.QWEN3, folder), folder


def reduced_dspark(target, folder):
    settings = {"markov_rank": conditioned.RANK, "block_size": 4}
    return draft_oracles.speculators("DSpark", target[1], folder, reduced=True, **settings)


def reduced_dflash(target, folder):
    settings = {"reduced": True, "sliding_window_non_causal": True}
    return draft_oracles.speculators("DFlash", target[1], folder, **settings)


def nested_dflash2(target, folder):
    return draft_oracles.speculators("DFlash2", target[1], folder, **conditioned.SELECTOR)


def flat_dflash2(target, folder):
    return draft_oracles.dflash2(target[0], folder)


def flat_dspark(target, folder):
    """DSpark's authors ship no package, so this is `speculators`' model under their config."""
    settings = {"markov_rank": conditioned.RANK, "block_size": 3}
    saved = folder / "saved"
    drafts = draft_oracles.speculators(
        "DSpark", target[1], saved, backbone=FULL_ATTENTION, **settings
    )
    config = json.loads((saved / "config.json").read_text())["transformer_layer_config"] | settings
    config |= {"architectures": ["Qwen3DSparkModel"], "mask_token_id": toy.MASK}
    tables = {
        "embed_tokens.weight": target[0].model.embed_tokens,
        "lm_head.weight": target[0].lm_head,
    }
    copies = {name: oracles.to_numpy(module.weight) for name, module in tables.items()}
    tensors = load_file(saved / "model.safetensors") | copies
    toy.write_checkpoint(folder, config | {"target_layer_ids": draft_oracles.TAPS}, tensors)
    return drafts


def assert_same_scores(proposal, theirs, anchor):
    """Every row that a tree can reach holds their best tokens after that row's parent."""
    waiting, seen, positions = [(0, 0, anchor)], set(), set()
    while waiting:
        row, position, previous = waiting.pop()
        positions.add(position)
        expected = theirs.log_probs(position, previous)
        ours, ids = proposal.log_probs[row], proposal.token_ids[row]
        np.testing.assert_allclose(ours, expected[ids], atol=TOLERANCE, rtol=0)
        np.testing.assert_allclose(ours, np.sort(expected)[::-1][:BUDGET], atol=TOLERANCE, rtol=0)
        below = [row + 1] if proposal.child_rows is None else proposal.child_rows[row]
        for child, token in zip(below, ids, strict=False):
            if 0 <= child < len(proposal.log_probs) and (child, token) not in seen:
                seen.add((child, token))
                waiting.append((child, position + 1, int(token)))
    assert positions == set(range(len(theirs.chain)))


def likeliest_prefixes(theirs, anchor):
    """A best-first search that scores the whole vocabulary after every node."""
    heap, found = [(0.0, (anchor,))], []
    while len(found) <= BUDGET:
        cost, path = heapq.heappop(heap)
        found.append(path[-1])
        if len(path) <= len(theirs.chain):
            for token, log_prob in enumerate(theirs.log_probs(len(path) - 1, path[-1])):
                heapq.heappush(heap, (cost - log_prob, (*path, token)))
    return found


def tree_tokens(proposal, anchor, budget):
    log_probs, ids, links = (None if table is None else table[None] for table in proposal)
    return build_tree(log_probs, ids, np.array([anchor]), budget, links).node_token_ids[0].tolist()


@pytest.mark.parametrize(
    ("save", "shards"),
    [
        (reduced_dspark, 1),
        (reduced_dspark, 8),
        (flat_dspark, 1),
        (reduced_dflash, 1),
        (nested_dflash2, 8),
        (flat_dflash2, 1),
        (flat_dflash2, 8),
    ],
)
def test_scores_trees_and_chains_are_the_packages(save, shards, target, load_on, tmp_path):
    run_theirs = save(target, tmp_path)
    weights = load_on(shards, target[1], tmp_path)
    weights = probes.as_on_a_gpu(weights) if shards > 1 else weights
    anchor, wide, narrow = probes.proposals(weights, TOKENS, BUDGET, 1)
    theirs = run_theirs(draft_oracles.layer_outputs(target[0], TOKENS), TOKENS, anchor)

    assert_same_scores(wide, theirs, anchor)
    assert tree_tokens(wide, anchor, BUDGET) == likeliest_prefixes(theirs, anchor)
    assert tree_tokens(narrow, anchor, len(theirs.chain) + 1) == [anchor, *theirs.chain, -1]

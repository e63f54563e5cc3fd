"""The Flax models against the numpy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.layers.cache import AttentionMetadata
from kdtree_jax.training import target as target_training
from kdtree_jax.training.drafter import block_logits
from ref import dflash, kimi
from tests.support import probes, toy

TOLERANCE = 1e-4
TOKENS = toy.prompt(150)  # two prefill chunks, three pages, and twice the drafter's window


def reference_draft(anchor, config=toy.DRAFTER, tokens=TOKENS):
    target = toy.target_tensors()
    outputs = kimi.forward(toy.TARGET, target, np.array(tokens))[1]
    return dflash.forward(config, toy.drafter_tensors(config), target, outputs, anchor)


@pytest.mark.parametrize("shards", [1, 8])
def test_target_logits(shards, load_on, toy_target, toy_drafter):
    weights = probes.as_on_a_gpu(load_on(shards, toy_target, toy_drafter))
    logits = probes.target_logits(weights, TOKENS)
    np.testing.assert_allclose(logits, toy.reference_logits(TOKENS), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("shards", "joined"), [(1, False), (2, True), (8, True)])
def test_draft_logits_after_a_chunked_prefill(shards, joined, load_on, toy_target, toy_drafter):
    """Covers the taps (the last layer's too, before the final norm), slot 0, every chunk's
    context, and the drafter's own RoPE and windows. 8 shards must copy its 2 key-value heads."""
    weights = load_on(shards, toy_target, toy_drafter)
    weights = probes.as_on_a_gpu(weights) if joined else weights
    anchor, log_probs = probes.draft_log_probs(weights, TOKENS)
    expected = probes.log_softmax(reference_draft(anchor))
    np.testing.assert_allclose(log_probs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    "mistake",
    [
        {"dflash_config": {"mask_token_id": toy.MASK, "target_layer_ids": [1, 0]}},
        {"rope_theta": toy.TARGET["rope_theta"]},
        {"rope_scaling": toy.YARN},
        {"sliding_window": 71},
        {"is_causal": False},
    ],
)
def test_that_comparison_notices_a_mistake(mistake):
    difference = reference_draft(5, toy.DRAFTER | mistake) - reference_draft(5)
    assert abs(difference).max() > 100 * TOLERANCE


def test_the_training_passes_compute_the_same_models(weights):
    tokens, anchors = jnp.array([TOKENS]), [3, 100]

    @jax.jit
    def both(weights):
        nothing = jnp.zeros(1, jnp.int32)
        view = AttentionMetadata.of_sequence(nothing[:, None], nothing, len(TOKENS))
        taps = weights.target(tokens, weights.allocate_caches(1).target, view, weights.tap_ids).taps
        drafts = block_logits(weights.drafter, weights.target, tokens, taps, jnp.array([anchors]))
        return target_training.forward(weights.target, tokens)[0][0], drafts[0]

    with jax.default_matmul_precision("highest"):
        logits, drafts = both(weights)
    np.testing.assert_allclose(logits, toy.reference_logits(TOKENS), atol=TOLERANCE, rtol=0)
    expected = [reference_draft(TOKENS[at], tokens=TOKENS[:at]) for at in anchors]
    np.testing.assert_allclose(drafts, expected, atol=TOLERANCE, rtol=0)

"""Whatever the drafter does, the output is the target's own."""

import jax
import numpy as np
import pytest
from jax import lax

from kdtree_jax import SamplingParams, Status, decode_round, generate_tokens, prefill
from kdtree_jax.decode.tree_shape import TreeShape
from ref import tree as ref_tree
from tests.support import drafters, probes, toy
from tests.support.drafters import DEPTH
from tests.support.probes import UNSTOPPED, one_round, start

STAR = np.where(np.arange(DEPTH)[:, None] == 0, -1.0, -np.inf) - 0.01 * np.arange(64)
SPREAD = np.broadcast_to(-0.3 - 0.4 * np.arange(64), (DEPTH, 64))


def cached_rows(state):
    """For each layer of both models, all rows' live entries, end to end."""
    rows = jax.device_get(state.rows)
    live = np.arange(192) < rows.lengths[:, None]
    layers = jax.device_get(jax.tree.leaves(state.caches))
    return [pages[rows.page_table].reshape(*live.shape, -1)[live] for pages in layers]


def test_the_real_drafter_gives_the_plain_output(weights, prompts, plain):
    ids, lengths, status = generate_tokens(
        weights, *toy.padded(prompts), UNSTOPPED, max_tokens=30, budget=15
    )
    assert (ids.tolist(), lengths.tolist()) == (plain, [30] * 3)
    assert status.tolist() == [Status.LENGTH] * 3


@pytest.mark.parametrize(
    ("budget", "topk"), [(1, None), (7, 1), (31, None), (32, None), (33, 2), (toy.VOCAB + 10, None)]
)
def test_every_tree_gives_the_plain_output(budget, topk, weights, started, plain, scripts):
    chain, zigzag, far_right = (0,) * DEPTH, (1, 0, 1, 0, 0, 1, 0), (30,) * DEPTH
    for ranks, log_probs in [(chain, drafters.CONFIDENT), (zigzag, SPREAD), (far_right, STAR)]:
        scripted = drafters.scripted(weights, scripts, ranks, log_probs)
        assert probes.finish(scripted, started, budget=budget, topk=topk)[0] == plain


def test_a_scattered_path_leaves_the_caches_of_a_fresh_prefill(weights, prompts, started, scripts):
    log_probs = np.full((DEPTH, 64), -50.0) - np.arange(64)
    log_probs[:3, :3] = [[-1, -1.1, -1.2], [-0.5, -5, -6], [-0.5, -5, -6]]
    log_probs[0, 3] = -1.8
    ids = np.zeros((1, DEPTH, 64), np.int32)
    parents = ref_tree.build_tree(np.float32([log_probs]), ids, ids[0, 0, :1], 15).parents[0]
    assert parents[[2, 5, 9]].tolist() == [0, 2, 5]

    scripted = drafters.scripted(weights, scripts, (1, 0, 0, 63, 63, 63, 63), log_probs)
    state = started
    for _ in range(3):
        state, result = one_round(scripted, state, TreeShape(15, 15, 8))
        assert np.asarray(result.path)[:, :5].tolist() == [[0, 2, 5, 9, -1]] * 3

    fresh = start(weights, [s[: len(p) + 12] for s, p in zip(scripts, prompts, strict=True)])
    np.testing.assert_array_equal(state.rows.lengths, fresh.rows.lengths)
    assert len(cached_rows(state)) == 5
    for ours, expected in zip(cached_rows(state), cached_rows(fresh), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_plain_rounds_leave_the_drafter_the_cache_of_a_fresh_prefill(
    load_on, toy_target, toy_drafter, prompts, scripts
):
    """The second row crosses into a new page, and the others end among the rounds."""
    weights = load_on(min(2, jax.device_count()), toy_target, toy_drafter)
    sampling = [SamplingParams(max_tokens=limit, ignore_eos=True) for limit in (3, 30, 1)]
    state = start(weights, prompts, sampling=sampling)
    before = state.output_lengths
    for _ in range(6):
        state, _ = one_round(weights, state, TreeShape(0, 1, 1))
    added = (state.output_lengths - before).tolist()
    assert added == [2, 6, 0]

    texts = [s[: len(p) + n] for s, p, n in zip(scripts, prompts, added, strict=True)]
    fresh = start(weights, texts, sampling=sampling)
    for ours, expected in zip(cached_rows(state), cached_rows(fresh), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def broken_logits(plain):
    three_finite = np.full(toy.VOCAB, -np.inf)
    three_finite[plain[0][1:4]] = 0
    some_nan = np.where(np.isinf(three_finite), np.nan, 0)
    one_infinite = np.where(np.arange(toy.VOCAB) == 5, np.inf, 0)
    everywhere = [np.full(toy.VOCAB, value) for value in (np.nan, -np.inf, np.inf)]
    return [(three_finite, 16), (some_nan, 16), (one_infinite, 1), *((x, 1) for x in everywhere)]


def test_broken_draft_logits_give_a_valid_tree_and_the_plain_output(weights, started, plain):
    for logits, nodes in broken_logits(plain):
        broken = drafters.fixed_logits(weights, logits)
        tree = jax.device_get(one_round(broken, started, TreeShape(15, 15, 8))[1].tree)
        assert tree.actual.tolist() == [nodes] * 3
        assert np.isfinite(tree.logw[:, :nodes]).all()
        assert np.isfinite(logits[tree.node_token_ids[:, 1:nodes]]).all()
        assert (tree.node_token_ids[:, nodes:] == -1).all()
        assert probes.finish(broken, started, budget=15)[0] == plain


def test_nan_in_unused_pages_and_rows_changes_nothing(weights, started, plain, scripts):
    scripted = drafters.scripted(weights, scripts)
    state = started
    dead = (np.arange(192) >= np.asarray(state.rows.lengths)[:, None]).reshape(-1, 64, 1)
    poisoned = jax.tree.map(lambda pages: np.where(dead, np.nan, pages), state.caches)
    state = state._replace(caches=poisoned)
    for _ in range(3):
        state, _ = one_round(scripted, state, TreeShape(15, 15, 8))
    assert state.output_ids(25).tolist() == [output[:25] for output in plain]


@pytest.mark.parametrize("shards", [1, 8])
def test_tied_logits_choose_the_lowest_id(shards, load_on, toy_target, toy_drafter, prompts):
    def repeat_thirty_rows(head):
        head[:] = head[np.arange(toy.VOCAB) % 30]

    weights = load_on(shards, toy_target, toy_drafter)
    tied = probes.edited(weights, "target.lm_head.weight", repeat_thirty_rows)
    outputs = probes.generate(tied, prompts, budget=15)[0]
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = toy.reference_logits(prompt + output)[len(prompt) - 1 : -1, :30]
        assert output == logits.argmax(-1).tolist()


@pytest.mark.parametrize("special", [0, toy.PAD_ID, toy.MASK])
def test_special_ids_are_ordinary_output(special, weights, prompts, plain):
    """Trading two ids' rows in the embedding and the head only renames them."""
    prompt, output = prompts[1], plain[1]
    pair = [special, output[3]]

    def trade(table):
        table[pair] = table[pair[::-1]]

    def renamed(ids):
        return [{pair[0]: pair[1], pair[1]: pair[0]}.get(i, i) for i in ids]

    for name in ("target.lm_head.weight", "target.embed_tokens.weight"):
        weights = probes.edited(weights, name, trade)
    scripted = drafters.scripted(weights, [renamed(prompt + output)])
    outputs = probes.finish(scripted, start(weights, [renamed(prompt)] * 3), budget=7, topk=1)[0]
    assert outputs == [renamed(output)] * 3


def test_rounds_run_in_a_users_scan_with_x64(weights, prompts, plain, scripts, set_x64):
    scripted = drafters.scripted(weights, scripts)
    set_x64(True)

    @jax.jit
    def three_rounds(weights, ids, lengths, sampling):
        def step(state, _):
            state, tokens, counts = decode_round(weights, state, budget=7, topk=1)
            return state, (tokens, counts)

        return lax.scan(
            step, prefill(weights, ids, lengths, sampling, max_model_len=160), length=3
        )[1]

    tokens, counts = three_rounds(scripted, *toy.padded(prompts), UNSTOPPED)
    assert (counts == 8).all()
    assert tokens.swapaxes(0, 1).reshape(3, -1).tolist() == [output[1:25] for output in plain]

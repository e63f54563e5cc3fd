import random
from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest

from kdtree_jax import Status, build_tree, decode_round, load
from kdtree_jax.drafters.ngram import Ngram, NgramConfig
from kdtree_jax.errors import UserError
from kdtree_jax.layers.runtime import Runtime
from tests.support import probes, toy

SMALL = NgramConfig(depth=5, span=32, longest_match=4, voters=3)
WIDTH, TOPK = 48, 4


@partial(jax.jit, static_argnums=0)
def _propose(config, tokens, lengths):
    return Ngram(config, Runtime()).propose(None, (), None, tokens, lengths, TOPK)[:2]


def propose(*histories):
    """What lies past a history is its own first token, which must never match."""
    tokens = np.int32([[*ids, *ids[:1] * (WIDTH - len(ids))] for ids in histories])
    return _propose(SMALL, tokens, np.int32([len(ids) - 1 for ids in histories]))


def candidates(*histories):
    """For each history and position, {token: probability}."""
    log_probs, ids = map(np.asarray, propose(*histories))
    assert (log_probs[..., :-1] >= log_probs[..., 1:]).all()
    assert ((ids == -1) == np.isneginf(log_probs)).all()
    return [
        [
            {i: np.exp(p) for p, i in zip(*each, strict=True) if i >= 0}
            for each in zip(*row, strict=True)
        ]
        for row in zip(log_probs, ids, strict=True)
    ]


def spelled_out(history):
    """The method of docs/models.md, one occurrence at a time."""
    history, found = history[-SMALL.span :], []
    for stop in range(1, len(history)):
        sizes = range(1, min(SMALL.longest_match, stop) + 1)
        if matches := [size for size in sizes if history[stop - size : stop] == history[-size:]]:
            found.append((max(matches), stop))
    voters = [(n, history[stop:] * SMALL.depth) for n, stop in sorted(found)[::-1][: SMALL.voters]]
    positions, leader = [], None
    for depth in range(SMALL.depth):
        votes = Counter()
        for size, ids in voters:
            votes[ids[depth]] += (size + depth) ** 2
        positions.append({token: n / (votes.total() + 5) for token, n in votes.items()})
        leader = leader or max((ids for _, ids in voters), key=lambda i: votes[i[0]], default=None)
        voters = [(size, ids) for size, ids in voters if ids[depth] == leader[depth]]
    return positions


def test_random_histories_follow_the_documented_method():
    rng = random.Random(0)
    histories = [rng.choices(range(rng.randint(1, 9)), k=rng.randint(1, WIDTH)) for _ in range(400)]
    for history, ours in zip(histories, candidates(*histories), strict=True):
        assert ours == [pytest.approx(each, rel=1e-5) for each in spelled_out(history)], history


@pytest.mark.parametrize(
    ("history", "chain"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 9, 2, 8, 1, 2], [3, 4, 5, 6, 7]),
        ([1, 5, 9, 1, 6, 7, 8, 0, 2, 1], [6, 7, 8, 0, 2]),
        ([9, 0, 1, 0], [1, 0, 1, 0, 1]),
        ([*list(range(31)), 0], [1, 2, 3, 4, 5]),
        ([*list(range(32)), 0], []),
    ],
    ids=["the longer match", "the newer match", "a loop", "the span's edge", "past the span"],
)
def test_the_likeliest_chain(history, chain):
    assert [token for token in propose(history)[1][0, :, 0].tolist() if token >= 0] == chain


def test_no_match_gives_a_root_only_tree():
    assert build_tree(*propose([3, 4, 5]), np.int32([5]), budget=7).actual.tolist() == [1]


def test_it_has_no_control_flow_and_its_cost_ignores_max_model_len():
    def lowered(max_model_len):
        return _propose.lower(NgramConfig(), np.zeros((1, max_model_len), np.int32), np.int32([0]))

    short, long = lowered(2**14), lowered(2**20)
    assert short.compile().cost_analysis()["flops"] == long.compile().cost_analysis()["flops"]
    assert not any(f"stablehlo.{op}" in long.as_text() for op in ("while", "case", "if"))


def test_it_is_the_default_and_gives_kimis_plain_output_on_eight_devices(load_on, toy_target):
    weights, prompt = load_on(8, toy_target), toy.prompt(140)
    state, longest = probes.start(weights, [prompt]), 0
    while state.status.item() == Status.RUNNING:
        state, _, counts = decode_round(weights, state, budget=7)
        longest = max(longest, counts.item())
    assert longest > 1
    toy.assert_greedy(prompt, state.output_ids(30).tolist()[0])


def test_dflash_switches_are_refused(toy_target):
    with pytest.raises(UserError, match="need a DFlash draft_model"):
        load(toy_target, "ngram", draft_causal=False)

"""The budget policy and the timing of overlapped steps, on simulated devices."""

import random
import statistics
from collections import deque

import numpy as np
import pytest

from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.engine.auto.budget import BudgetPolicy, Outlook, RoundTime, workload_of
from kdtree_jax.engine.auto.tuner import Tuner
from kdtree_jax.engine.in_flight import Pipeline
from kdtree_jax.runner.buckets import Buckets
from kdtree_jax.runner.report import RoundOutcomes

# A round's time at each budget.
CPU = {0: 1.0, 7: 3.0}
SMALL_MODEL = {0: 1.0, 7: 1.25, 15: 1.27, 31: 1.3}
EXPERTS = {0: 1.0, 7: 1.7, 15: 2.4, 31: 3.6}
FULL_BATCH = {0: 1.0, 7: 4.0, 15: 7.0, 31: 13.0}
GPU_BUDGETS = list(EXPERTS)
ONE_ROW = workload_of("p", [100])


def tuner_of(budgets, **options):
    return Tuner(list(budgets), slots=32, **options)


def choose(tuner, workload, budgets, rows=1):
    """With others waiting, every row counts."""
    return tuner.choose(workload, list(budgets), dict.fromkeys(range(rows), 1), others_wait=True)


def outcomes_of(paths, nodes, promised=1.0):
    padded = np.array([path + [-1] * (8 - len(path)) for path in paths])
    each = np.ones(len(paths))
    return RoundOutcomes(padded, each > 0, (each * nodes).astype(int), each * promised)


def accepted_nodes(rng, skill):
    """A path down an endless best-first tree. A worse guess comes later in it."""
    path = [0]
    while len(path) < 8 and rng.random() < skill:
        path.append(path[-1] + rng.choice([1, 1, 1, 1, 2, 3, 6, 14]))
    return path


def simulate(policy, costs, skill, rounds, rows=1, workload=ONE_ROW):
    """Its tokens a second, as a share of the best fixed budget's on the same text."""
    rng, late = random.Random(0), deque()
    tokens, seconds, fixed = 0, 0.0, dict.fromkeys(costs, 0)
    for _ in range(rounds):
        choice = choose(policy, workload, costs, rows)
        budget = choice.budget
        paths = [accepted_nodes(rng, skill) for _ in range(rows)]
        for each in costs:
            fixed[each] += sum(node <= each for path in paths for node in path)
        paths = [[node for node in path if node <= budget] for path in paths]
        tokens, seconds = tokens + sum(map(len, paths)), seconds + costs[budget]
        noise = 20 if rng.random() < 0.03 else rng.uniform(1, 1.05)
        late.append(
            (choice, list(range(rows)), outcomes_of(paths, budget + 1), costs[budget] * noise)
        )
        if len(late) > 1:
            policy.learn(workload, *late.popleft())
    return tokens / seconds / max(fixed[each] / costs[each] / rounds for each in costs)


@pytest.mark.parametrize("skill", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    ("costs", "rows"), [(CPU, 1), (SMALL_MODEL, 1), (EXPERTS, 1), (FULL_BATCH, 32)]
)
def test_it_comes_within_five_percent_of_the_best_fixed_budget(costs, rows, skill):
    assert simulate(tuner_of(costs), costs, skill, 2000, rows) > 0.95


def test_useless_drafts_cost_a_cpu_little_even_in_one_short_call():
    assert simulate(tuner_of(CPU), CPU, 0, 256) > 0.95


@pytest.mark.parametrize("costs", [CPU, SMALL_MODEL, EXPERTS])
def test_it_leaves_budget_zero_when_drafts_improve_and_returns_when_they_fail(costs):
    policy = tuner_of(costs)
    for skill in (0, 0.95, 0):
        simulate(policy, costs, skill, 400)
        assert simulate(policy, costs, skill, 1000) > 0.95


@pytest.mark.parametrize(("path", "best"), [([0], 0), ([0, 1, 2, 3], 7)])
def test_probes_take_their_allowance(path, best):
    costs, tokens, seconds = {0: 1.0, 7: 2.0}, 0, 0.0
    policy = tuner_of(costs)
    for _ in range(10_000):
        choice = choose(policy, ONE_ROW, costs)
        budget = choice.budget
        nodes = path[: budget + 1]
        policy.learn(ONE_ROW, choice, [0], outcomes_of([nodes], budget + 1), costs[budget])
        tokens, seconds = tokens + len(nodes), seconds + costs[budget]
    assert 1 - tokens / seconds / (len(path) / costs[best]) == pytest.approx(0.015, abs=0.002)


def test_a_budget_whose_first_tries_brought_no_time_is_tried_again():
    policy = tuner_of(CPU)
    assert [choose(policy, ONE_ROW, CPU).budget for _ in range(2)] == [7, 7]
    assert simulate(policy, {0: 1.0, 7: 1.1}, 0.9, 2000) > 0.95


def test_it_follows_the_batch_and_the_context():
    policy = tuner_of(GPU_BUDGETS)
    one, many, long = (workload_of("p", each) for each in ([100], [100] * 32, [50_000]))
    assert workload_of("p", [900]) == one
    for _ in range(2):
        scores = [
            simulate(policy, costs, 0.7, 500, rows, workload)
            for costs, rows, workload in [
                (SMALL_MODEL, 1, one),
                (FULL_BATCH, 32, many),
                (FULL_BATCH, 1, long),
            ]
        ]
    assert min(scores) > 0.9


def test_a_new_workload_keeps_the_last_choice_and_is_timed_only_if_it_lasts():
    policy, wide = tuner_of(GPU_BUDGETS), workload_of("p", [100] * 32)
    simulate(policy, FULL_BATCH, 0.7, 100, rows=32, workload=wide)
    for rows in (16, 8, 4, 2, 1):
        draining = workload_of("p", [100] * rows)
        assert [choose(policy, draining, GPU_BUDGETS, rows).budget for _ in range(3)] == [0] * 3
    assert simulate(policy, SMALL_MODEL, 0.7, 500) > 0.9
    assert choose(policy, workload_of("another program", [100]), GPU_BUDGETS).budget == 31


def seconds_for_a_static_batch(costs, skills, others_wait=False):
    policy, rng, seconds = tuner_of(CPU), random.Random(0), 0.0
    left = dict.fromkeys(range(len(skills)), 1000)
    while left:
        choice = policy.choose(ONE_ROW, list(costs), left, others_wait=others_wait)
        budget = choice.budget
        paths = {row: [n for n in accepted_nodes(rng, skills[row]) if n <= budget] for row in left}
        outcomes = outcomes_of(list(paths.values()), budget + 1)
        policy.learn(ONE_ROW, choice, list(left), outcomes, costs[budget])
        left = {row: n - len(paths[row]) for row, n in left.items() if n > len(paths[row])}
        seconds += costs[budget]
    return seconds


def test_fast_rows_do_not_choose_a_tree_that_delays_a_static_batch():
    costs, skills = {0: 1.0, 7: 1.7}, [0.1, 0.95] * 4
    best = min(seconds_for_a_static_batch({budget: costs[budget]}, skills) for budget in costs)
    assert best / seconds_for_a_static_batch(costs, skills) > 0.95
    assert best / seconds_for_a_static_batch(costs, skills, others_wait=True) < 0.9


def test_a_new_request_is_not_judged_by_those_before_it():
    costs, policy = {0: 1.0, 7: 2.0}, tuner_of(CPU)
    simulate(policy, costs, 0, 300)
    assert choose(policy, ONE_ROW, costs).budget == 0
    policy.start(0)
    assert simulate(policy, costs, 0.95, 20) > 0.95


def prices_after(seconds_of, promised=(3, 3)):
    """Two rows whose full trees always give three tokens."""
    tuner = tuner_of([0, 7], expert_share=0.02)
    for _ in range(40):
        choice = choose(tuner, ONE_ROW, [7], rows=2)
        nodes = 1 if choice.trial else 8
        outcomes = outcomes_of([[0, 1, 2][:nodes]] * 2, nodes, np.array(promised))
        tuner.learn(ONE_ROW, choice, [0, 1], outcomes, seconds_of(1 - 0.98 ** (2 * nodes)))
    return choose(tuner, ONE_ROW, [7], rows=2).prices


def test_a_nodes_price_is_what_the_batch_would_make_in_its_time():
    prices = prices_after(lambda share: 8 + 26 * share, promised=(3, 5))
    rate = 2 * 3 / (8 + 26 * (1 - 0.98**16))
    # The other row's eight nodes have read some of the experts already.
    expected = rate * 26 * 0.02 * 0.98 ** (8 + np.arange(8))
    np.testing.assert_allclose(prices[0], expected, rtol=0.02)
    # The second row's drafter promises twice what it delivers.
    np.testing.assert_allclose(prices[1], 2 * expected, rtol=0.06)


def test_nothing_is_cut_where_nodes_cost_nearly_nothing():
    assert prices_after(lambda share: 8 + share) is None


@pytest.mark.parametrize(("share_read", "best"), [(0.04, 7), (0.15, 0)])
def test_a_round_is_costed_by_the_running_trees_and_not_by_those_that_were_timed(share_read, best):
    """Two tokens pay for a tree that takes 7.4 seconds, but not for the 14 that were timed."""
    policy, plain = BudgetPolicy(), Outlook(tokens=1, share_read=0.02)
    policy.add_time(ONE_ROW, 0, RoundTime(seconds=5, share_read=0.02))
    policy.add_time(ONE_ROW, 7, RoundTime(seconds=14, share_read=0.15))
    offered = {0: plain, 7: Outlook(tokens=2, share_read=share_read)}
    chosen = [policy.choose(ONE_ROW, offered, all_experts_seconds=60) for _ in range(40)]
    assert statistics.mode(chosen) == best


@pytest.mark.parametrize(("nodes", "tried"), [(4, False), (16, True)])
def test_a_larger_budget_is_tried_only_when_trees_fill_the_smaller(nodes, tried):
    budgets, chosen = [0, 7, 15], set()
    tuner = tuner_of(budgets, expert_share=0.02)
    for _ in range(200):
        choice = choose(tuner, ONE_ROW, budgets)
        size = 1 if choice.trial else min(nodes, choice.budget + 1)
        seconds = 5 + 26 * (1 - 0.98**size)
        tuner.learn(ONE_ROW, choice, [0], outcomes_of([[0, 1, 2, 3][:size]], size), seconds)
        chosen.add(choice.budget)
    assert (15 in chosen) == tried


@pytest.mark.parametrize("blocking", [False, True])
def test_overlapped_steps_are_charged_their_own_time(blocking):
    now = device_free = 0.0

    def launch(seconds):
        nonlocal now, device_free
        now += 0.25
        device_free = max(device_free, now) + seconds
        now = device_free if blocking else now
        return device_free

    def wait(done_at):
        nonlocal now
        now = max(now, done_at)

    pipeline, charged, durations = Pipeline(lambda: now), [], [2, 8, 2, 2, 16, 4]
    now += 100  # idle time is nobody's
    for seconds in durations:
        with pipeline.dispatching():
            done_at = launch(seconds)
        pipeline.add(done_at)
        if len(pipeline.steps) > 1:
            charged.append(pipeline.collect(wait)[1])
    assert charged == [seconds + 0.25 * blocking for seconds in durations[:-1]]


def test_a_round_that_is_sent_in_halves_is_charged_both_and_the_masks_between():
    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds

    pipeline, charged = Pipeline(lambda: now), []
    for first_half, masks in (8, 2), (32, 4), (0, 0):
        with pipeline.dispatching():
            spend(first_half)
        if pipeline.steps:
            charged.append(pipeline.collect(lambda _: None)[1])
        spend(masks)
        with pipeline.dispatching():
            spend(1)
        pipeline.add(None)
    assert charged == [8 + 2 + 1, 32 + 4 + 1]


def test_a_gpu_gets_passes_that_fit_their_tokens_and_small_trees_for_wide_batches():
    shapes = {TreeShape(budget, budget, 8) for budget in GPU_BUDGETS}
    buckets = Buckets.make(shapes, context=8192, max_num_seqs=200, on_gpu=True, shards=1)
    assert [64 * buckets.tiles_for(live) for live in (1, 8, 9, 32)] == [128, 512, 1280, 2048]
    largest = [buckets.round_sizes_for(rows)[-1].tree.budget for rows in (8, 16, 32, 200)]
    assert largest == [31, 15, 7, 7]
    assert buckets.tokens_a_pass == 2048
    assert [buckets.round_sizes_for(rows)[0].rows for rows in (1, 2, 4, 16)] == [1, 8, 8, 16]
    on_cpu = Buckets.make(shapes, context=8192, max_num_seqs=1, on_gpu=False, shards=1)
    assert on_cpu.prefill_tiles == (2,)

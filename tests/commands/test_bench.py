import json
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

from kdtree_jax import SamplingParams, Status, bench, decode_round, load_tokenizer, prefill
from kdtree_jax.benchmarks.auto import replay
from kdtree_jax.benchmarks.auto.drafts import Draft, record_drafts
from kdtree_jax.benchmarks.common import kimi_share
from kdtree_jax.benchmarks.grammar import rounds
from tests.support import toy
from tests.support.commands import SMALL


def test_mixed_requests_equal_their_solo_runs_and_lose_no_page(toy_target, capsys):
    flags = "--model", toy_target, *SMALL, "--num-requests", 12, "--pages", 14
    bench.main(["requests", "--json", *map(str, flags)])
    last = json.loads(capsys.readouterr().out)["rows"][-1]
    assert (last["requests"], last["pages lost"]) == (12, 0)
    assert last["checked"] == last["equal to solo"] == 9


def test_serving_runs_every_case_and_its_agents_hit_the_cache(toy_target, capsys):
    """The lengths are far below a page, except that the agents' histories grow past one."""
    model = "--model", toy_target, "--draft-model", "ngram", "--load-format", "auto", *SMALL[:-2]
    sizes = "--mock-devices", 1, "--max-model-len", 400, "--max-cache-tokens", 4000, "--repeats", 1
    found = {}
    for shrink, cases in (
        (200, "one-prompt burst next-turn pause early-stop"),
        (32, "agents scoring penalties samples"),
    ):
        flags = *model, *sizes, "--shrink", shrink, "--cases", *cases.split()
        bench.main(["serving", "--json", *map(str, flags)])
        for row in json.loads(capsys.readouterr().out)["rows"]:
            found.setdefault(row["case"], []).append(row["result"])
    assert [len(results) for results in found.values()] == [5, 1, 2, 4, 2, 4, 2, 2, 1]
    assert found["agents"][1] > 50 and found["agents"][3] == 0


def test_offloading_runs_every_case_and_its_agents_hit_only_with_it(toy_target, capsys):
    model = "--model", toy_target, "--draft-model", "ngram", "--load-format", "auto", *SMALL[:-2]
    sizes = "--mock-devices", 1, "--max-model-len", 400, "--max-cache-tokens", 448, "--repeats", 1
    flags = *model, *sizes, "--kv-offloading-size", 0.25, "--shrink", 200, "--history", 14_000
    bench.main(["offloading", "--json", *map(str, flags)])
    found = {}
    for row in json.loads(capsys.readouterr().out)["rows"]:
        found.setdefault(row["case"], []).append(row["result"])
    assert [len(results) for results in found.values()] == [9, 4, 3]
    assert found["return"][2] >= 256
    assert found["agents"][1] > 80 and found["agents"][3] < 20


def test_replayed_drafts_take_the_rounds_that_the_real_loop_takes(load_on):
    weights, prompt = load_on(1, "demo"), load_tokenizer("demo").encode("class Stack:\n")
    [drafts] = record_drafts(weights, [prompt], max_tokens=24, temperature=0, budget=7)
    params = SamplingParams(max_tokens=24, ignore_eos=True)
    state, rounds = prefill(weights, *toy.padded([prompt]), params, max_model_len=64), 0
    while state.status[0] == Status.RUNNING:
        state, rounds = decode_round(weights, state, budget=7)[0], rounds + 1
    assert rounds < 20
    assert replay.replay_fixed([drafts], 7) == pytest.approx(
        23 / rounds / replay.round_seconds(7, 8)
    )


def chains(confidence, count, length):
    """Requests whose drafts are chains, in which every node is right with this chance."""
    odds = np.float32(confidence) ** np.arange(16) * (np.arange(16) < 8)
    paths = np.minimum(np.random.default_rng(0).geometric(1 - confidence, (count, length)), 8)
    return [[Draft(odds, list(range(nodes))) for nodes in each] for each in paths]


@pytest.mark.parametrize("confidence", [0.1, 0.6, 0.95])
def test_in_a_replay_auto_nearly_matches_the_best_fixed_budget(confidence):
    requests = chains(confidence, 2, 1000)
    best = max(replay.replay_fixed(requests, budget) for budget in (0, 1, 2, 3, 5, 7))
    assert replay.replay_auto(requests) > 0.95 * best


def test_prices_pay_in_a_batch_of_good_and_bad_drafts():
    requests = [*chains(0.95, 2, 1000), *chains(0.1, 2, 300)]
    assert replay.replay_auto(requests, 4) > 1.03 * replay.replay_auto(requests, 4, prices=False)


def test_start_counts_the_programs_that_hold_the_layers(toy_target, capsys):
    model = "--model", toy_target, "--load-format", "auto", *SMALL[:-2], "--mock-devices", 1
    bench.main(["start", "--json", *map(str, model), "--max-model-len", "400"])
    [row] = json.loads(capsys.readouterr().out)["rows"]
    assert (row["with the layers"], row["planned scratch GB"]) == (3, 0)  # prefill, batches 1 and 2


def test_a_row_is_printed_before_the_next_is_measured(monkeypatch, capsys):
    def run(_: Namespace):
        yield {"name": "first", "ms": 1.234}
        assert capsys.readouterr().out.split() == ["name", "ms", "first", "1.23"]
        yield {"name": "second", "ms": None}

    monkeypatch.setattr(bench.kernels, "run", run)
    bench.main(["kernels"])
    assert capsys.readouterr().out.split()[:2] == ["second", "-"]


def test_grammar_times_rounds_with_and_without_a_schema(toy_target, monkeypatch, capsys):
    def load_with_riders(*arguments, load=kimi_share.load):
        """As Kimi has on a GPU."""
        config, weights = load(*arguments)
        buckets = replace(config.buckets, prefill_tiles=(1, 4)).with_riders()
        return replace(config, buckets=buckets), weights

    def time_out_of_step(client, requests, time=rounds._ms_a_round):
        """The second starts while the first runs, as when its grammar is ready later."""
        first, second = requests
        return time(client, [first, second._replace(prompt_ids=second.prompt_ids[1:])])

    monkeypatch.setattr(kimi_share, "load", load_with_riders)
    monkeypatch.setattr(rounds, "_ms_a_round", time_out_of_step)
    model = "--model", toy_target, "--draft-model", "ngram", "--tokenizer", toy_target, *SMALL[:-2]
    sizes = "--mock-devices", 1, "--max-model-len", 400, "--max-tokens", 40, "--repeats", 1
    bench.main(["grammar", "--json", "--batch-size", "2", *map(str, model + sizes)])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["schema"] for row in rows] == ["none", "strings", "enums", "maxLength", "free text"]
    assert all(row["ms a round"] > 0 for row in rows)
    bench.main(["grammar", "--json", "--case", "masks", *map(str, model + sizes)])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) == 5 and all(row["slowest"] >= row["ms a tree"] > 0 for row in rows)

"""`bench peer` without vLLM: its models, its arithmetic, and our engine behind its pipes."""

import json
import sys

import pytest

from kdtree_jax import bench
from kdtree_jax.benchmarks import peer
from kdtree_jax.benchmarks.peer import cases, models
from kdtree_jax.benchmarks.peer.engine_process import EngineProcess, Setup, Step
from kdtree_jax.errors import MachineError, UserError
from kdtree_jax.loading.locate import locate
from kdtree_jax.targets import read_target_config


def test_a_python_without_vllm_is_refused_before_anything_loads():
    with pytest.raises(UserError, match="has no vLLM; name one"):
        bench.main(["peer", "--vllm-python", "false"])


def test_the_engines_take_turns_and_only_rounds_get_a_drafter(monkeypatch, capsys):
    """Their times are made up."""
    turns = []

    def measure(command, setup, names):
        is_ours = command == peer.our_command()
        turns.append((is_ours, setup.budget, names))
        assert locate(setup.target).config() and locate(setup.drafter).config()
        return [cases.Figure(name, 2 if is_ours else 3) for name in names]

    monkeypatch.setattr(peer, "_measure", measure)
    bench.main(["peer", "--json", "--vllm-python", "true", "--cases", "rounds", "agents"])
    both, rounds = ["rounds", "agents"], ["rounds"]
    assert turns == [(False, 0, both), (True, 0, both), (False, 7, rounds), (True, 7, rounds)]
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["work"], row["ratio"]) for row in rows] == [(w, 1.5) for w in both + rounds]


def test_the_model_is_an_eighth_of_kimi(tmp_path):
    target, _ = models.write(tmp_path, layers=61)
    share = read_target_config(locate(str(target)).config())
    assert (share.vocab_size, share.hidden_size) == (20_480, 7168)


def test_a_round_is_timed_only_while_the_whole_batch_runs():
    """One request starts 10 rounds late. Alone a round takes 1 second, and together 3."""
    times = [*range(10), *range(10, 100, 3), *range(98, 108)]
    early, late = ([Step(at, 0, [1], False) for at in each] for each in (times[:40], times[10:]))
    assert cases.seconds_a_round([early, late]) == cases.seconds_a_round([late, early]) == 3
    with pytest.raises(RuntimeError, match="hardly ran together"):
        cases.seconds_a_round([early[:18], late])


def test_an_engine_that_dies_is_reported():
    with (
        EngineProcess([sys.executable, "-c", "pass"], Setup("", "", 0, 1)) as engine,
        pytest.raises(MachineError, match="has ended"),
    ):
        engine.wait_until_ready()


def test_our_engine_prefills_samples_and_takes_turns(toy_target, monkeypatch):
    for name, value in {"_TOKEN_IDS": range(10, 50), "_GROUP": 2, "_TURN_OUT": 6}.items():
        monkeypatch.setattr(cases, name, value)
    setup = Setup(str(toy_target), "ngram", 0, 4096, max_model_len=256, max_num_seqs=2)
    with EngineProcess(peer.our_command(), setup) as engine:
        assert engine.wait_until_ready().startswith("kdtree-jax")
        work = cases.Cases(engine, 0, shrink=1024)
        figures = [*work.prefill(), *work.samples(), *work.agents()]
    assert len(figures) == 7
    assert all(figure.ms > 0 for figure in figures)

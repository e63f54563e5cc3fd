"""Two processes on loopback, with one CPU device each."""

import json
import signal

import pytest

from kdtree_jax import LLM
from tests.support import commands, toy, two_hosts
from tests.support.requests import PLAIN

ON_CPU = {"env": {"JAX_PLATFORMS": "cpu"}}


def finish_both(processes):
    try:
        return [commands.finish(process) for process in processes]
    finally:
        processes[1].kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each process works in a folder of its own, and both can see "floats"."""
    folder = tmp_path_factory.mktemp("hosts")
    floats = toy.TARGET | {"quantization_config": None}
    for name in "floats", "0/mine":
        toy.write_like_kimi(folder / name, floats, toy.target_tensors(floats))
    (folder / "1").mkdir()
    return folder


@pytest.fixture(scope="module")
def seen(toy_target, toy_drafter, folder):
    port = commands.free_port()
    script = "-m", two_hosts.__name__, port
    results = finish_both(
        [
            commands.start(*script, rank, toy_target, toy_drafter, folder, **ON_CPU)
            for rank in (0, 1)
        ]
    )
    assert [result.returncode for result in results] == [0, 0], [r.stderr for r in results]
    return [json.loads(result.stdout.splitlines()[-1]) for result in results]


def test_under_overload_and_aborts_every_process_gets_one_hosts_tokens(
    seen, llm, folder, toy_target
):
    expected = [each.token_ids for each in llm.generate(two_hosts.PROMPTS, two_hosts.EACH)]
    for process in seen:
        assert process["overload"] == expected and process["preemptions"] > 0
        assert any(process["riders"])
        assert process["stopped"] == expected[1][: len(process["stopped"])] != expected[1]
        assert process["in flight"][-1] == 0  # or the caller's collective could cross a step's
        assert process["own collective"] == [1, 1]
        assert process["afterwards"] == expected[0]
        cold, back = process["cold and back"]
        assert back[:2] == cold[:2] and back[0] == expected[0] and (cold[3], back[3]) == (0, 128)
        assert cold[1] < len(cold[0]) - 1  # drafts were accepted, so the rounds depend on them
        assert back[2] == pytest.approx(cold[2], abs=1e-4)
    assert seen[0]["unseeded"] == seen[1]["unseeded"]
    assert seen[0]["alone"] == expected[0]
    [constrained] = llm.generate(two_hosts.PROMPTS[:1], two_hosts.CONSTRAINED)
    assert seen[0]["constrained"] == constrained.token_ids

    [thought] = llm.generate([two_hosts.THINKING], two_hosts.BRIEFLY)
    assert seen[0]["thought"] == seen[1]["thought"] == thought.token_ids

    assert seen[0]["refusal"].startswith("process 1: mine is not a folder")
    with LLM(toy_target, **PLAIN) as updated:
        updated.update_weights(folder / "floats")
        [after] = updated.generate(two_hosts.PROMPTS[:1], two_hosts.EACH[0])
    assert seen[0]["updated"] == after.token_ids != expected[0] and seen[0]["version"] == "1"

    # One fixture, so that two workers do not each start the processes.
    assert seen[0]["errors"] == seen[1]["errors"] and len(seen[0]["errors"]) == 3
    assert all("differ in their prompts or settings" in error for error in seen[0]["errors"])


def generate_on_both(toy_target, *flags_by_rank):
    shared = [
        *("-m", "kdtree_jax.generate", "--model", toy_target, "--tree-budget", 0, "--ignore-eos"),
        *("--num-processes", 2, "--coordinator-address", f"127.0.0.1:{commands.free_port()}"),
    ]
    return [
        commands.start(*shared, "--process-id", rank, *flags, **ON_CPU)
        for rank, flags in enumerate(flags_by_rank)
    ]


def assert_both_end(processes, status, message):
    for result in finish_both(processes):
        assert result.returncode == status, result.stderr
        assert message in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_different_prompts_are_an_error_on_both(toy_target):
    processes = generate_on_both(toy_target, ["-p", "a"], ["-p", "b"])
    assert_both_end(processes, 2, "differ in their prompts or settings")


def test_a_cache_that_is_split_over_both_gives_the_reference_tokens(toy_target):
    prompt = toy.prompt(125)
    flags = "--context-parallel", "--prompt-ids", ",".join(map(str, prompt)), "--max-tokens", 8
    results = finish_both(generate_on_both(toy_target, *[(*flags, "--json")] * 2))
    assert [result.returncode for result in results] == [0, 0], [r.stderr for r in results]
    output = json.loads(results[0].stdout)["token_ids"]
    assert len(output) == 8
    toy.assert_greedy(prompt, output)


def test_splitting_the_cache_on_one_alone_is_an_error_on_both(toy_target):
    processes = generate_on_both(toy_target, ["-p", "a", "--context-parallel"], ["-p", "a"])
    assert_both_end(processes, 2, "differ in their models or options")


def test_one_hosts_mistake_ends_both_with_its_message(toy_target):
    processes = generate_on_both(toy_target, ["-p", "a"], ["-p", ""])
    assert_both_end(processes, 2, "error: process 1: the prompt is empty")


def test_sigterm_in_mid_stream_ends_both(toy_target, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\n" * 1000)
    flags = "--prompts-file", tmp_path / "prompts.txt", "--max-num-seqs", 1, "--max-tokens", 50
    processes = generate_on_both(toy_target, flags, flags)
    assert processes[0].stdout.readline()
    processes[1].send_signal(signal.SIGTERM)
    assert_both_end(processes, 143, "error: process 1: terminated")


def test_slurm_does_not_choose_a_processs_gpus(monkeypatch):
    """JAX would keep only the GPU that SLURM_LOCALID names."""
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "a", "NTASKS": "2", "PROCID": "0", "LOCALID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    script = """
import sys, jax
from argparse import Namespace
from kdtree_jax.cli import hosts
hosts.join(Namespace(coordinator_address=sys.argv[1], num_processes=1, process_id=0))
print(jax.config.values["jax_cuda_visible_devices"])
"""
    assert commands.python("-c", script, f"127.0.0.1:{commands.free_port()}").stdout == "all\n"


def test_a_progress_bar_neither_shares_nor_follows_the_last_error():
    """The watchdog reports from its own thread, while the main one is still drawing."""
    script = """
import threading
from unittest.mock import Mock
from tqdm import tqdm
from kdtree_jax.cli import command, hosts
reported = threading.Event()
job = Mock(process=0, fail=lambda *_: Mock(status=3, __str__=lambda _: "the job failed"))
job.meet = lambda *_: reported.set()
with tqdm(total=2):
    command.note("error: an entry failed")
    threading.Thread(target=hosts.end_all, args=(job, "", 3)).start()
    reported.wait()
"""
    result = commands.finish(commands.start("-c", script))
    lines = result.stderr.splitlines()
    assert result.returncode == 3
    assert "error: an entry failed" in lines and lines[-1] == "error: the job failed"

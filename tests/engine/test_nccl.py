"""The engine on real NCCL ranks that share one GPU. They take turns, so this shows only values."""

import json

import pytest

from kdtree_jax import SamplingParams, load_tokenizer
from kdtree_jax.benchmarks.decode import held_out_prompts
from tests.support import commands, draws, ties, toy

pytestmark = pytest.mark.gpu

OVER_LOOPBACK = {
    "CUDA_VISIBLE_DEVICES": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    **dict.fromkeys(["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"], "1"),
}
# When a draining batch shrinks depends on the clock, and in bfloat16 each size rounds differently.
GENERATE_IN_ONE_BATCH_SIZE = """
import runpy
from kdtree_jax.engine import batching
batching._LEAST_PATIENCE_SECONDS = float("inf")
runpy.run_module("kdtree_jax.generate", run_name="__main__")
"""
LOAD_WITH_A_CACHE_OF_ITS_OWN = """
import argparse, jax
from kdtree_jax.cli import hosts, model_flags
parser = argparse.ArgumentParser()
parser.add_argument("caches")
model_flags.add_model_flags(parser)
hosts.add_host_flags(parser)
args = parser.parse_args()
jax.config.update("jax_compilation_cache_dir", f"{args.caches}/{args.process_id}")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hosts.join(args)
jax.block_until_ready(model_flags.make_config(args).blueprint.load())
hosts.finish_together()
"""
EITHER_CACHE = pytest.mark.parametrize("cache", ["--no-context-parallel", "--context-parallel"])


def start_job(ranks, *arguments):
    shared = [
        *(*arguments, "--tensor-parallel-size", ranks, "--num-processes", ranks),
        *("--coordinator-address", f"127.0.0.1:{commands.free_port()}"),
    ]
    env = OVER_LOOPBACK | {"XLA_CLIENT_MEM_FRACTION": str(0.9 / ranks)}
    # NCCL refuses two ranks on one card of one host, so each rank names a host of its own.
    return [
        commands.start(*shared, "--process-id", rank, env=env | {"NCCL_HOSTID": f"h{rank}"})
        for rank in range(ranks)
    ]


def start_ranks(ranks, entries, folder, *flags):
    folder.mkdir(exist_ok=True)
    (folder / "in.json").write_text(json.dumps(entries))
    command = "-c", GENERATE_IN_ONE_BATCH_SIZE, "--prompts-file", folder / "in.json", "--ignore-eos"
    return start_job(ranks, *command, "--tree-budget", 7, "--max-num-seqs", len(entries), *flags)


def results_of(processes):
    try:
        results = list(map(commands.finish, processes))
    finally:
        for process in processes:
            process.kill()
    assert {result.returncode for result in results} == {0}, [result.stderr for result in results]
    return list(map(json.loads, results[0].stdout.splitlines()))


@EITHER_CACHE
def test_eight_ranks_give_the_reference_tokens_in_float32(cache, toy_target, toy_drafter, tmp_path):
    prompts = [toy.prompt(70), toy.prompt(100)]  # the second hits the first's page
    settings = [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}]
    entries = [
        {"prompt_ids": p, "max_tokens": 6, **s} for p, s in zip(prompts, settings, strict=True)
    ]
    model = "--model", toy_target, "--draft-model", toy_drafter, "--dtype", "float32"
    results = results_of(start_ranks(8, entries, tmp_path, *model, "--max-model-len", 256, cache))
    assert results[1]["stats"]["cached_tokens"] == 64
    for prompt, each, result in zip(prompts, settings, results, strict=True):
        assert len(result["token_ids"]) == 6
        draws.assert_sampled(prompt, result["token_ids"], SamplingParams(**each))


@EITHER_CACHE
def test_two_ranks_in_bfloat16_stay_within_rounding_captured_or_not(cache, load_on, tmp_path):
    encode = load_tokenizer("demo").encode
    prompts = [encode(text)[-60:] for text in held_out_prompts(["stdlib"], 4)]
    entries = [{"prompt_ids": prompt, "max_tokens": 50, "logprobs": True} for prompt in prompts]
    jobs = [
        start_ranks(2, entries, tmp_path / flag, flag, cache, "--max-model-len", 128)
        for flag in ("--capture-collectives", "--no-capture-collectives")
    ]
    captured, uncaptured = map(results_of, jobs)
    assert set(captured[0]["stats"]["kernel_backend"].values()) == {"mosaic"}
    for field in "token_ids", "logprobs":
        assert [each[field] for each in captured] == [each[field] for each in uncaptured]
    ties.assert_within_rounding(load_on(1, "demo"), prompts, [r["token_ids"] for r in captured])


@pytest.mark.parametrize("cache", ["--kv-cache-dtype=fp8", "--context-parallel"])
def test_on_two_ranks_a_hit_on_the_host_equals_one_on_the_device(cache, tmp_path):
    """The third prompt takes the whole pool."""
    history = toy.prompt(200)
    prompts = history, history, toy.prompt(240, seed=1), history
    entries = [{"prompt_ids": prompt, "max_tokens": 12, "logprobs": True} for prompt in prompts]
    pool = "--max-num-seqs", 1, "--max-cache-tokens", 256, "--kv-offloading-size", 0.25
    _, hit, _, back = results_of(start_ranks(2, entries, tmp_path, cache, *pool))
    assert hit["stats"]["cached_tokens"] == back["stats"]["cached_tokens"] == 192
    assert (back["token_ids"], back["logprobs"]) == (hit["token_ids"], hit["logprobs"])


@pytest.mark.parametrize("flag", ["--capture-collectives", "--no-capture-collectives"])
def test_each_program_of_a_round_is_one_graph_only_if_its_collectives_are_captured(flag):
    command = "-m", "kdtree_jax.bench", "round", "--json", "--mock-devices", 1, flag
    model = "--model", "demo", "--draft-model", "demo"
    work = "--context", 128, "--prefill", 0, "--budgets", 0, 7
    [report] = results_of(start_job(2, *command, *model, *work))
    graphs = [row["graphs"] for row in report["rows"]]
    assert (graphs == [3, 4]) == (flag == "--capture-collectives"), graphs


def test_hosts_start_again_when_only_one_has_programs_in_its_cache(tmp_path):
    """JAX lets only process 0 write, so the other one then compiles alone."""
    for _ in range(2):
        results_of(start_job(2, "-c", LOAD_WITH_A_CACHE_OF_ITS_OWN, tmp_path, "--model", "demo"))
    assert any(tmp_path.glob("0/jit_*")) and not any(tmp_path.glob("1/jit_*"))

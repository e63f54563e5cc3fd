"""The parts of the GPU benchmarks that a CPU can check. Nothing here asserts on time."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from kdtree_jax import bench
from kdtree_jax.benchmarks.common import direct, stand_ins, timing
from kdtree_jax.benchmarks.common.timing import Kernel, Window
from kdtree_jax.benchmarks.kernels import baselines
from kdtree_jax.benchmarks.round import driver as round_driver
from kdtree_jax.benchmarks.round import stages as round_stages
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import UserError
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.locate import locate
from kdtree_jax.runner.buckets import Buckets
from kdtree_jax.targets import read_target_config
from tests.support import bundles


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
@pytest.mark.parametrize("arguments", [["kernels"], ["round", "--mock-devices", "1"]])
def test_profiling_needs_a_gpu(arguments):
    with pytest.raises(UserError, match="JAX found none"):
        bench.main(arguments)


@pytest.mark.parametrize("flag", ["--capture-collectives", "--coordinator-address=127.0.0.1:1"])
def test_what_needs_real_collectives_refuses_mocked_ones(flag):
    with pytest.raises(UserError, match="add --mock-devices 1"):
        bench.main(["round", flag])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_round_is_timed_and_plotted(
    devices, toy_target, toy_drafter, tmp_path, monkeypatch, capsys
):
    """The profile and the card's ceilings are made up."""
    if devices > jax.device_count():
        pytest.skip(f"needs {devices} devices")

    def profile(work):
        [(job, run)] = work.items()
        run()
        kernels = [Kernel("build_tree", 0, 1000), Kernel("experts_down", 1, 2000)]
        return {job: Window(kernels, {"cuGraphLaunch": 3 * devices})}

    monkeypatch.setattr(timing, "require_gpu", lambda: None)
    monkeypatch.setattr(timing, "profile", profile)
    monkeypatch.setattr(timing.Ceilings, "measure", lambda: timing.Ceilings(1e3, 1e3))
    models = ["--model", str(toy_target), "--draft-model", str(toy_drafter), "--mock-devices", "1"]
    sizes = ["--context", "20", "--prefill", "8", "--budgets", "0", "--batch-size", "2"]
    sizes += ["--tensor-parallel-size", str(devices)]
    bench.main(["round", "--json", "--plot", str(tmp_path / "round.svg"), *models, *sizes])
    plain, prefill = json.loads(capsys.readouterr().out)["rows"]
    assert (plain["pass"], plain["experts read"], plain["experts"]) == ("plain", 3, 2)
    assert plain["graphs"] == 3
    assert prefill["tokens/s"] == pytest.approx(8 / prefill["ms"] * 1e3)
    assert "Memory floor" in (tmp_path / "round.svg").read_text()
    with pytest.raises(UserError, match="--plot must name"):
        bench.main(["round", "--plot", str(tmp_path / "missing" / "round.svg")])


@pytest.mark.parametrize("nodes", [1, 8], ids=["two ahead", "one ahead"])
@pytest.mark.parametrize(("host", "period"), [(10, 24), (32, 32)])
def test_a_rounds_time_is_the_slower_of_host_and_device(host, period, nodes, monkeypatch):
    """On a made-up clock, where a dispatch's 24 of device time start when the host has sent it."""
    clock = SimpleNamespace(now=0, device_free=0)

    def send_round(job, rows):
        clock.now += host
        end = clock.device_free = max(clock.now, clock.device_free) + 24
        return SimpleNamespace(block_until_ready=lambda: setattr(clock, "now", max(clock.now, end)))

    driver = SimpleNamespace(
        weights=SimpleNamespace(on_gpu=True),
        _size=lambda job: SimpleNamespace(nodes=nodes),
        _send_round=send_round,
        _check=lambda job, report: None,
    )
    monkeypatch.setattr(round_driver, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert round_driver.Driver._time_rounds(driver, None, None) == (period, host)


def test_a_prompt_takes_the_long_passes_that_it_fills_and_shares_the_others():
    usual = Buckets((), (32,), 2)
    prompts = [SimpleNamespace(last_page=pages - 1) for pages in (260, 40)]
    passes = list(direct.passes(usual.with_long_pass(), prompts))
    assert [each[0].page for each in passes] == [0, 128, 256, 28]
    assert list(map(len, passes)) == [128, 128, 32, 12]
    assert list(map(len, direct.passes(usual, prompts))) == [32] * 9 + [12]


def test_the_heap_baseline_builds_the_reference_tree():
    bundle = bundles.read("tree_ties")
    inputs = bundle["top_log_probs"], bundle["top_token_ids"], bundle["root_token_ids"]
    _, parents, visibility = baselines.heap_tree(32, *inputs)
    np.testing.assert_array_equal(parents, bundle["parents"])
    np.testing.assert_array_equal(visibility, bundle["visibility"])


def test_a_rounds_kernels_are_sorted_into_stages():
    one = {"gemm_a": 1, "build_tree": 2, "nvjet": 4, "experts_down": 8, "paged_attention": 16}
    one |= {"fusion": 32, "ncclDevKernel_AllGather": 256, "accept_tree": 64, "gemm_b": 128}
    kernels = [Kernel(name, 0, duration) for name, duration in one.items()]
    stages = round_stages.microseconds_by_stage(kernels, is_a_round=True)
    assert list(stages.values()) == [1, 2, 256, 8, 16, 4, 32, 64, 128]


def test_a_profile_of_several_gpus_counts_the_first_ones_kernels():
    def plane(name, line, event):
        events = [SimpleNamespace(name=event, start_ns=1000, duration_ns=2000)]
        return SimpleNamespace(name=name, lines=[SimpleNamespace(name=line, events=events)])

    gpus = [plane(f"/device:GPU:{index}", "Stream #7", f"on {index}") for index in (1, 0)]
    found = timing._kernels_and_host_events([*gpus, plane("/host:CPU", "python", "launch")])
    assert found == ([Kernel("on 0", 1, 2)], [Kernel("launch", 1, 2)])
    with pytest.raises(RuntimeError, match="recorded nothing on a GPU"):
        timing._kernels_and_host_events([])


def test_a_profile_that_lost_kernels_is_refused():
    with pytest.raises(RuntimeError, match="3 kernels for 2 calls"):
        Window([Kernel("a", 0, 1)] * 3, {}).calls(2)


def test_kimis_floor_counts_only_the_experts_that_are_read():
    target = read_target_config(locate("preset:kimi-k2.6").config()).build(Runtime("bfloat16", 8))
    weights = Weights(target, None, jax.sharding.AbstractMesh((8,), ("model",)), ())
    counts = [stand_ins.count_experts(weights, tokens) for tokens in (1, 8, 32)]
    assert counts == pytest.approx([8, 60, 188], abs=1)
    few, more = (
        round_stages.bytes_read(weights, context=0, experts=n, drafts=False) for n in (8, 9)
    )
    assert more - few == pytest.approx(60 * 3 * 256 * 7168 * (1 / 2 + 2 / 32))


def test_a_root_alone_reads_its_own_experts(toy_target, capsys):
    sizes = ["--budgets", "0", "--num-prompts", "1", "--rounds", "1", "--data", "stdlib"]
    model = ["--model", str(toy_target), "--tensor-parallel-size", "1"]
    bench.main(["overlap", "--json", *model, *sizes])
    [row] = json.loads(capsys.readouterr().out)["rows"]
    assert row["experts"] == pytest.approx(row["uniform"]) == 2

"""`check`. Without a GPU, stand-ins play the kernels and NVIDIA's management library."""

import re
import shutil
import threading
from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pynvml
import pytest

from kdtree_jax import check
from kdtree_jax.checks import collectives, kernels, machine, memory
from kdtree_jax.checks.op_calls import op_calls
from kdtree_jax.checks.op_inputs import random_inputs
from kdtree_jax.errors import HangError
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from pallas_kernels import accept, backends, tree_build
from tests.support import commands
from tests.support.hub import serving

KIMI = Options("preset:kimi-k2.6", "preset:kimi-k2.6-dflash", dtype="bfloat16")
NO_KERNELS = "--kernel-backend", "xla"
ONE_DEVICE = "--tensor-parallel-size", 1
needs_two_devices = pytest.mark.skipif("jax.device_count() < 2")


@pytest.fixture
def run_check(run):
    return partial(run, main=check.main)


@pytest.fixture
def hub(tmp_path, toy_target, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("toy/target", toy_target)
        yield hub


def calls_of(options):
    return op_calls(Blueprint.read(options), options)


def shapes_of(arrays):
    return [(array.shape, array.dtype) for array in jax.tree.leaves(arrays)]


def test_this_machine_can_serve_the_demo(run_check):
    status, out, _ = run_check()
    assert status == 0, out
    assert re.search(r"^ok +memory +Memory on each of", out, re.M)
    assert re.search(r"^ok +weights .*drafter has them all", out, re.M)
    assert bool(re.search(r"^ok +all-reduce +16 KiB", out, re.M)) == (jax.device_count() > 1)
    assert out.endswith("This machine can serve demo.\n")


def test_too_few_devices_and_too_little_memory_both_fail_with_their_fixes(run_check, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(DeviceMemory, "here", lambda _: DeviceMemory.named("h100"))
    status, out, err = run_check("--model", KIMI.model, "--tensor-parallel-size", 2, *NO_KERNELS)
    assert status == 1
    assert re.search(r"FAIL +model .* but JAX has 1\n +Fix: check CUDA_VISIBLE_DEVICES", out)
    assert re.search(r"FAIL +memory +the model does not fit.*\n +Fix: it would fit with", out)
    assert re.search(r"note +weights .*has no weights.*\n +They will take about [\d,.]+ GB", out)
    assert err.endswith("cannot serve preset:kimi-k2.6; see model, memory\n")


def test_memory_that_others_hold_fails(monkeypatch):
    pieces = iter([jnp.zeros(1)] * 4)

    def piece():
        for each in pieces:
            return each
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(DeviceMemory, "here", lambda _: DeviceMemory.named("h100"))
    monkeypatch.setattr(
        memory, "jax", SimpleNamespace(**vars(jax) | {"jit": lambda *_, **__: piece})
    )
    _, free = memory.check_memory(Options("preset:qwen3-8b", tensor_parallel_size=1), 1)
    assert re.match(r"FAIL +free memory +a card gave 1.1 GB of .*\n.*other processes", str(free))


def test_the_download_is_sized_and_not_made(run_check, hub, toy_target, monkeypatch):
    size = sum(path.stat().st_size for path in toy_target.glob("*.safetensors"))
    for free, verdict in (size, "ok"), (size - 1, "FAIL"):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        status, out, _ = run_check("--model", "toy/target", *ONE_DEVICE, *NO_KERNELS)
        assert re.search(rf"^{verdict} +download ", out, re.M)
        assert (status, "HF_HUB_CACHE" in out) == ((0, False) if verdict == "ok" else (1, True))
    assert hub.weight_downloads() == []


@needs_two_devices
def test_a_wrong_sum_fails_and_stops_generate_before_it_downloads(run, hub, monkeypatch):
    monkeypatch.setattr(collectives, "_all_reduce", lambda values: 2 * values)
    status, _, err = run("--model", "toy/target", "--tensor-parallel-size", 2, "-p", "Hi")
    assert status == 1
    assert "error: an all-reduce of 16 KiB over 2 devices gave a wrong sum" in err
    assert hub.weight_downloads() == []


def test_a_collective_that_never_ends_is_named_and_the_process_ends():
    script = """
import jax
from jax import lax
from kdtree_jax import check
from kdtree_jax.checks import collectives
from kdtree_jax.cli import command

def forever(values):
    return lax.while_loop(lambda x: x[0, 0] >= 0, lambda x: lax.psum(x, "model"), values)

collectives._all_reduce = forever
command.run(check.main)
"""
    arguments = "-c", script, "--deadline", 1
    result = commands.finish(commands.start(*arguments, devices=2, env={"JAX_PLATFORMS": "cpu"}))
    assert result.returncode == 1
    assert re.search(r"FAIL +all-reduce .* did not finish in 1 s\n +Fix: ", result.stdout)
    assert result.stderr.splitlines()[-1].startswith("error: an all-reduce of 16 KiB")


@needs_two_devices
@pytest.mark.parametrize(
    ("least_to_fail", "disabled", "fix"),
    [
        (2**24, "0", "set NCCL_P2P_DISABLE=1"),
        (2**24, "1", "in a container"),
        (2**14, "0", "a large one works"),
    ],
)
def test_the_fix_for_a_gpus_all_reduce_follows_what_failed(
    least_to_fail, disabled, fix, monkeypatch
):
    monkeypatch.setenv("NCCL_P2P_DISABLE", disabled)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(collectives, "_time_all_reduce", lambda _, size: 1 / (size - least_to_fail))
    *_, last = collectives.check_all_reduce(2)
    assert last.verdict == "FAIL"
    assert last.fix.startswith(fix)


@pytest.fixture(scope="module")
def tree_calls():
    calls = calls_of(Options(tensor_parallel_size=1))
    return [call for call in calls if call.op.__name__.endswith("_tree")][-2:]


@pytest.fixture
def tree_kernels(tree_calls, monkeypatch):
    """Checks the demo's two tree ops alone. Each kernel is its twin, changed by the test."""
    monkeypatch.setattr(backends, "gpu_generation", lambda: backends.HOPPER)

    def install(change_accepted):
        def build(*inputs, **static):
            tree = tree_build.xla.build_tree(*inputs, **static)
            return tree._replace(logw=tree.logw * 1.001)

        def walk(*inputs):
            return change_accepted(*accept.xla.accept_tree(*inputs))

        monkeypatch.setattr(tree_build.mosaic, "build_tree", build)
        monkeypatch.setattr(accept.mosaic, "accept_tree", walk)

    monkeypatch.setattr(kernels, "op_calls", lambda *_: tree_calls)
    return install


def refuse(*_):
    raise ValueError("too much shared memory")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda path, tokens, length: (path, tokens, length + 1), "differs from XLA's result"),
        (refuse, r"failed \(ValueError: too much shared memory\)"),
    ],
)
def test_a_wrong_kernel_fails_by_name(change, problem, tree_kernels, run_check):
    tree_kernels(change)
    status, out, err = run_check(*ONE_DEVICE)
    assert status == 1
    assert re.search(r"^ok +build_tree +within 0.10% of XLA", out, re.M)
    shapes = r"with target_token_ids \[4, 8\], tree \[4, 8\]"
    fix = "Fix: pass --kernel-backend xla"
    assert re.search(rf"FAIL +accept_tree +its kernel {problem}\n +{shapes}\n +{fix}", out)
    assert err.endswith("see accept_tree\n")


def test_a_kernel_that_never_ends_is_named(tree_kernels, monkeypatch):
    tree_kernels(refuse)
    released = threading.Event()
    monkeypatch.setattr(kernels, "_run", lambda _: released.wait())
    options = Options(tensor_parallel_size=1)
    with pytest.raises(HangError, match=r"the kernel of build_tree did not finish in 0\.01 s"):
        list(kernels.check_kernels(Blueprint.read(options), options, 0.01))
    released.set()


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([[3.0, 4.0], [30.0, 45.0]], [[3.0, 4.0], [30.0, 40.0]], 0.1),
        ([[0.0, 0.0], [1.1, -np.inf]], [[0.0, 0.0], [1.0, -np.inf]], 0.1),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1000, 1], [1000, 2], np.inf),
    ],
)
def test_the_difference_is_that_of_the_worst_vector(ours, theirs, expected):
    assert kernels.difference(np.array(ours), np.array(theirs)) == pytest.approx(expected)


def test_kimis_calls_have_one_devices_shapes_and_lower_for_cuda(pretend_hopper):
    calls = calls_of(replace(KIMI, tensor_parallel_size=8))
    first = {call.op.__name__: call for call in reversed(calls)}
    assert first.keys() == {
        *("build_tree", "accept_tree", "top_logits", "write_entries", "route", "all_experts"),
        *("norm_project", "absorb", "project", "latent_attention", "grouped_attention"),
        "expanded_attention",
    }
    assert first["all_experts"].arrays["gate"].words.shape == (384, 256, 7168 // 8)
    assert first["latent_attention"].arrays["q"].shape == (1, 1, 8, 576)
    for call in calls:
        if call.op.__name__ != "all_experts":  # a gigabyte; the toy's are in the next test
            inputs = random_inputs(call)
            assert shapes_of(inputs) == shapes_of(call.arrays), call.op.__name__
    call = first["route"]
    traced = jax.jit(partial(call.op, **call.static)).trace(**call.arrays)
    assert "call @mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_random_inputs_give_every_twin_real_work(cache, toy_target, toy_drafter):
    options = {"tensor_parallel_size": 2, "context_parallel": True, "kv_cache_dtype": cache}
    calls = calls_of(Options(toy_target, toy_drafter, **options))
    by_op = defaultdict(list)
    for call in calls:
        by_op[call.op.__name__].append((call, random_inputs(call)))
    assert by_op.keys() >= {"partial_attention", "merge_and_project", "write_entries"}
    for name, made in by_op.items():
        if cache == "fp8" and "cache" not in made[0][1]:
            continue
        call, inputs = made[:2][-1]  # for most ops, the round with trees
        results = kernels.lower(call, backend="xla").compile()(**inputs)
        for array in kernels._comparable(call, results):
            assert np.isfinite(array).all() and array.any(), name
        if name == "accept_tree":
            assert results.accept_len.min() >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["preset:qwen3-8b", "preset:kimi-k2.6"])
def test_the_real_kernels_pass(model):
    options = replace(KIMI, model=model, draft_model=f"{model}-dflash", tensor_parallel_size=8)
    findings = list(kernels.check_kernels(Blueprint.read(options), options, 120))
    assert len(findings) >= 7
    assert {finding.verdict for finding in findings} == {"ok"}, findings


@pytest.fixture
def nvml(monkeypatch):
    """A host whose cards have so many working NVLinks each."""

    def link_state(card, link):
        if link >= 18:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(link < card)

    def install(links, cuda=13_000):
        answers = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetCudaDriverVersion": lambda: cuda,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlDeviceGetCount": lambda: len(links),
            "nvmlDeviceGetHandleByIndex": links.__getitem__,
            "nvmlDeviceGetName": lambda _: "H200",
            "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=150e9),
            "nvmlDeviceGetNvLinkState": link_state,
            "nvmlDeviceGetMaxPcieLinkGeneration": lambda _: 5,
            "nvmlDeviceGetCurrPcieLinkWidth": lambda _: 16,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)
        return {finding.name: finding for finding in machine.check_machine()}

    return install


def test_the_driver_cards_and_links_are_reported(nvml):
    found = nvml([18, 18, 18])
    assert found["driver"].detail == "580.1, for CUDA up to 13.0"
    assert found["cards"].detail == "3 x H200, 150.0 GB"
    assert found["links"][::2] == ("ok", "3 x 18 NVLinks up, PCIe 5 x16")
    uneven = nvml([18, 0, 18])["links"]
    assert uneven.verdict == "note"
    assert "1 x no NVLink" in uneven.detail


@pytest.mark.parametrize(("cuda", "fix"), [(13_000, "cuda extra"), (12_080, "driver to 580")])
def test_gpus_that_jax_does_not_use_fail(cuda, fix, nvml, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(machine, "_asked_for_the_cpu", lambda: False)
    devices = nvml([0], cuda)["devices"]
    assert devices.verdict == "FAIL"
    assert fix in devices.fix

from dataclasses import replace

import psutil
import pytest

from kdtree_jax import LLM
from kdtree_jax.checks.memory import check_memory
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading import host_memory
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options

GIB = 2**30
KIMI = Options("preset:kimi-k2.6", "preset:kimi-k2.6-dflash", dtype="bfloat16")


def kimi_plan(size, **options):
    options = replace(KIMI, tensor_parallel_size=8, kv_offloading_size=size, **options)
    return EngineConfig.make(options, memory=DeviceMemory.named("h200")).plan


@pytest.fixture(scope="module")
def plan():
    return kimi_plan(500)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a host with 1,000 GiB available, and writes its cgroups' files."""
    memory = psutil.virtual_memory()._replace(available=1000 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)

    def write(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")

    return write


def test_the_host_holds_the_latent_once_and_the_devices_pay_for_staging(plan):
    offloading, without = plan.offloading, kimi_plan(0)
    once = 61 * 576 * 2 + 6 * 8 * 2 * 128 * 2
    assert 0.99 * 500 * GIB < offloading.tokens * once < 500 * GIB
    assert sum(offloading.regions) * 8 == 500 * GIB
    assert plan.footprint.without_cache - without.footprint.without_cache > 0.5e9
    assert f"{offloading.tokens:,} tokens fit in 500 GiB" in plan.describe()
    assert "pages in transit" in plan.describe()
    assert without.offloading is None and "transit" not in without.describe()
    assert f"each GiB of host memory would keep about {GIB / once:,.0f}." in without.describe()


def test_with_fp8_the_host_holds_more_and_staging_takes_less(plan):
    fp8 = kimi_plan(500, kv_cache_dtype="fp8")
    assert fp8.offloading.tokens > 1.48 * plan.offloading.tokens
    fit = fp8.footprint.pages_within(fp8.memory.limit) * 64
    assert f"With --kv-cache-dtype fp8, {fit:,} would fit" in plan.describe()


SECOND_VERSION = {
    "own": "0::/pod/server",
    "pod/server/memory.max": "max",
    "pod/memory.max": 100 * GIB,
    "pod/memory.current": 90 * GIB,
    "pod/memory.stat": f"anon {20 * GIB}\nactive_file {30 * GIB}\ninactive_file {40 * GIB}",
}
FIRST_VERSION_IN_A_CONTAINER = {
    "own": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/",
    "memory/memory.limit_in_bytes": 100 * GIB,
    "memory/memory.usage_in_bytes": 90 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {70 * GIB}",
}


@pytest.mark.parametrize(
    ("files", "spare"), [({}, 984), (SECOND_VERSION, 64), (FIRST_VERSION_IN_A_CONTAINER, 64)]
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(files, spare, machine):
    machine(files)
    assert host_memory.spare_bytes() == spare * GIB


def test_a_size_that_the_host_cannot_spare_is_refused_and_fails_the_check(machine, toy_target):
    machine(SECOND_VERSION)
    with pytest.raises(UserError, match=r"is 65 GiB, but this host .* can spare 64\.0"):
        LLM(toy_target, kv_offloading_size=65)
    for size, verdict in (65, "FAIL"), (1, "ok"):
        options = Options(toy_target, tensor_parallel_size=1, kv_offloading_size=size)
        findings = {each.name: each.verdict for each in check_memory(options, 1)}
        assert findings["host memory"] == verdict


def test_a_size_past_xlas_limit_names_the_variable(plan, machine, monkeypatch):
    large = replace(plan.offloading, size=900 * GIB)
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    with pytest.raises(UserError, match="set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=113 before"):
        large.require_room()
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "113")
    large.require_room()


@pytest.mark.parametrize("size", [-1, float("nan"), float("inf"), "8", True, None, 10**400])
def test_a_bad_size_is_refused_by_name(size):
    with pytest.raises(UserError, match="kv_offloading_size must be a number of GiB"):
        Options(kv_offloading_size=size)


def test_a_size_that_holds_nothing_is_refused_with_one_that_would_do(toy_target):
    with pytest.raises(UserError, match="too small") as refusal:
        EngineConfig.make(Options(toy_target, kv_offloading_size=1e-6))
    enough = float(str(refusal.value).split()[-3])
    assert EngineConfig.make(Options(toy_target, kv_offloading_size=enough)).plan.offloading.tokens

import os
import re

import jax
import pytest

from kdtree_jax import LLM, generate
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading import device_memory
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options

VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
KIMI = {"model": "preset:kimi-k2.6", "draft_model": "preset:kimi-k2.6-dflash", "dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    jax.devices()  # so that JAX has started with the real environment
    for name in VARIABLES:
        monkeypatch.setenv(name, "")


def kimi_plan(card, shards=8, context_parallel=False, **sizes):
    options = Options(
        **KIMI, tensor_parallel_size=shards, context_parallel=context_parallel, **sizes
    )
    return EngineConfig.make(options, memory=DeviceMemory.named(card)).plan


@pytest.mark.parametrize(
    ("shards", "split"),
    [(1, {}), (8, {}), (8, {"context_parallel": True}), (1, {"kv_cache_dtype": "fp8"})],
)
def test_the_plan_counts_the_bytes_that_a_device_holds(
    shards, split, load_on, toy_target, toy_drafter
):
    weights = load_on(shards, toy_target, toy_drafter, **split)
    options = {"model": toy_target, "draft_model": toy_drafter, "dtype": "float32", **split}
    plan = EngineConfig.make(Options(**options, tensor_parallel_size=shards, max_num_seqs=2)).plan

    def held(tree):
        return sum(array.addressable_shards[-1].data.nbytes for array in jax.tree.leaves(tree))

    assert (held(weights.target), held(weights.drafter)) == (
        plan.footprint.target,
        plan.footprint.drafter,
    )
    assert held(weights.allocate_caches(plan.pages)) == plan.cache_bytes
    assert (plan.max_model_len, plan.pages) == (400, 14)


def test_kimi_on_eight_h200s():
    plan = kimi_plan("H200")
    assert 77e9 < plan.footprint.target + plan.footprint.drafter < 80e9
    assert plan.footprint.per_token == 70_272 + 24_576 // 8
    assert plan.max_model_len == 262_144
    assert plan.total_bytes <= plan.memory.limit


def test_an_rtx_pro_6000_needs_the_raised_pool():
    with pytest.raises(UserError, match=r"78\.\d+ GB for weights.*XLA_CLIENT_MEM_FRACTION=0\.92"):
        kimi_plan("RTX PRO 6000")
    device_memory.raise_memory_fraction()
    fit = kimi_plan("RTX PRO 6000").max_model_len
    assert 150_000 < fit < 262_144
    with pytest.raises(
        UserError, match=f"fit with max_model_len {fit}, or context_parallel, or kv_ca"
    ):
        kimi_plan("RTX PRO 6000", max_model_len=262_144)


def test_an_fp8_cache_holds_a_whole_context_on_rtx_pro_6000s():
    device_memory.raise_memory_fraction()
    usual, fp8 = (kimi_plan("RTX PRO 6000", kv_cache_dtype=each) for each in ("auto", "fp8"))
    assert fp8.footprint.per_token == 61 * 640 + 24_576 // 8
    assert fp8.max_model_len == 262_144
    assert fp8.total_bytes <= fp8.memory.limit
    assert f"With --kv-cache-dtype fp8, {fp8.pages * 64:,} would fit" in usual.describe()
    assert f"Without --kv-cache-dtype fp8, {usual.pages * 64:,} would fit" in fp8.describe()


@pytest.mark.parametrize(("card", "tokens"), [("RTX PRO 6000", 1_100_000), ("H200", 4_500_000)])
def test_a_split_cache_holds_several_full_contexts(card, tokens):
    device_memory.raise_memory_fraction()
    whole, split = (kimi_plan(card, context_parallel=each) for each in (False, True))
    text_only = kimi_plan(card, context_parallel=True, language_model_only=True)
    assert split.footprint.per_token == (70_272 + 24_576) // 8
    assert split.max_model_len == 262_144
    assert text_only.pages * 64 >= tokens
    assert split.pages * 64 >= 4 * 262_144
    assert split.total_bytes <= split.memory.limit
    assert f"With --context-parallel, {split.pages * 64:,} would fit" in whole.describe()
    fit = whole.footprint.pages_within(whole.memory.limit) * 64
    assert f"Without --context-parallel, {fit:,} would fit" in split.describe()
    assert kimi_plan(card, max_cache_tokens=fit).pages * 64 == fit


@pytest.mark.parametrize("card", ["h200", "b200"])
def test_the_default_servers_all_reduce_scratch_fits_outside_the_pool(card):
    device_memory.raise_memory_fraction()
    options = Options(**KIMI, tensor_parallel_size=8)
    config = EngineConfig.make(options, memory=DeviceMemory.named(card))
    fast = [(size.rows, size.tree.budget) for size in config.buckets.fast_all_reduce]
    assert fast == [(1, 0), (1, 7), (8, 0), (1, 15), (2, 7), (16, 0)]
    assert 3e9 < config.plan.scratch <= 4e9 < config.plan.memory.outside_the_pool
    assert "all-reduces keep up to 3.69 GB" in config.plan.describe()
    assert len(config.buckets.round_sizes) + len(config.buckets.prefill_tiles) <= 24


@pytest.mark.parametrize(
    ("card", "options", "long_tiles"),
    [
        ("h200", {}, 128),
        ("h200", {"max_cache_tokens": 780_000}, 0),
        ("h200", {"max_model_len": 6144}, 0),  # no prompt could fill it
        ("rtx-pro-6000", {}, 0),
        ("rtx-pro-6000", {"context_parallel": True}, 0),
        ("rtx-pro-6000", {"max_model_len": 16_384, "max_num_seqs": 4}, 128),
    ],
)
def test_only_a_card_with_room_to_spare_gets_the_long_pass(card, options, long_tiles):
    device_memory.raise_memory_fraction()
    options = Options(**KIMI, tensor_parallel_size=8, **options)
    config = EngineConfig.make(options, memory=DeviceMemory.named(card))
    assert config.buckets.long_tiles == long_tiles
    assert ("long prefill" in config.plan.describe()) == bool(long_tiles)
    assert config.plan.total_bytes <= config.plan.memory.limit


def test_without_room_outside_the_pool_or_under_capture_all_rounds_use_nccl(monkeypatch):
    assert kimi_plan("h200", capture_collectives=True).scratch == 0
    monkeypatch.setenv(VARIABLES[0], "0.98")
    assert kimi_plan("h200").scratch == 0


def test_a_refusal_names_a_device_count_that_fits():
    with pytest.raises(UserError, match="would fit with tensor_parallel_size 8"):
        kimi_plan("h200", shards=4)


@pytest.mark.parametrize("name", VARIABLES)
def test_a_users_own_fraction_stands(name, monkeypatch):
    monkeypatch.setenv(name, "0.5")
    device_memory.raise_memory_fraction()
    assert {key: os.environ[key] for key in VARIABLES} == dict.fromkeys(VARIABLES, "") | {
        name: "0.5"
    }
    assert DeviceMemory.named("100GB").limit == 50e9
    assert DeviceMemory.named("2 GiB").limit == 2**30


def test_llm_goes_by_the_allocators_limit_and_names_the_variable(monkeypatch):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    limit = {"bytes_limit": 76_980_000_000, "bytes_in_use": 1_000_000_000}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: limit)
    with pytest.raises(UserError, match=r"has 75\.98 GB.*XLA_CLIENT_MEM_FRACTION=0\.92"):
        LLM(**KIMI, load_format="dummy")


def test_dry_run_plans_for_devices_that_are_not_here(capsys):
    models = ["--model", KIMI["model"], "--draft-model", KIMI["draft_model"]]
    generate.main([*models, "--dry-run", "--device-memory", "h100", "--tensor-parallel-size", "16"])
    out = capsys.readouterr().out
    assert "each of 16 device" in out
    assert re.search(r"target weights +40\.\d\d GB", out)
    assert re.search(r"[\d,]+ tokens fit", out)

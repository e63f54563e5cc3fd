"""Compiles for cards that are not here. It needs the `cuda` extra, and no GPU."""

import importlib.util
import json

import pytest

from tests.support import commands

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra"
)
FUSED_PRODUCTS = {"norm_project", "project"}
FUSED_KIMI = FUSED_PRODUCTS | {"absorb_low_rank", "paged_attention", "route", "experts_gate_up"}


def compile_for(module, *arguments):
    return commands.python("-m", f"tests.support.absent_card.{module}", *arguments).stdout


def compile_engine(*arguments):
    """Each kind of step's kernels, the collectives that keep scratch, and the plan for those."""
    kernels, *scratch = json.loads(compile_for("engine", *arguments)).values()
    return {step: set(names) for step, names in kernels.items()}, *scratch


def assert_kimi_runs_on_its_kernels(kernels):
    assert kernels["DraftStep"] >= FUSED_PRODUCTS | {"build_tree"}
    assert kernels["VerifyStep"] >= FUSED_KIMI | {"experts_down"}
    assert "experts_finish" in kernels["VerifyStep"]  # a plain round's single token
    assert kernels["CommitStep"] >= {"accept_tree", "write_entries"}
    assert "paged_attention" in kernels["MixedStep"]


@pytest.mark.parametrize("card", ["sm_120", "sm_100"])
def test_every_kernel_compiles(card):
    assert "all kernels compiled" in compile_for("kernels", card)


@pytest.mark.parametrize(
    ("card", "flag"), [("sm_120", "--context-parallel"), ("sm_100", "--capture-collectives")]
)
def test_over_pcie_or_under_capture_kimis_engine_keeps_no_scratch(card, flag):
    kernels, with_scratch, _ = compile_engine(card, "kimi-k2.6", "8", flag)
    assert_kimi_runs_on_its_kernels(kernels)
    assert set(with_scratch.values()) == {0}


@pytest.mark.parametrize("card", ["sm_90", "sm_100"], ids=["H200", "B200"])
def test_over_nvlink_only_small_rounds_keep_scratch_and_the_plan_counts_it(card):
    kernels, with_scratch, planned_bytes = compile_engine(card, "kimi-k2.6", "8", "--wide")
    assert_kimi_runs_on_its_kernels(kernels)
    two_layers, context, thresholds = 5, 1, 8
    assert with_scratch == {
        "prompt": 0,
        "plain": two_layers + context,
        "tree": 2 * two_layers + context + 2 * thresholds,
        "wide": 0,
    }
    assert planned_bytes == with_scratch["tree"] * 4 * 2**20


def test_a_dense_engine_compiles_with_the_fused_products():
    kernels, *_ = compile_engine("sm_90", "qwen3-8b", "4")
    assert kernels["VerifyStep"] >= FUSED_PRODUCTS | {"paged_attention"}

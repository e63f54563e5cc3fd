"""Compiles for cards that are not here. It needs the `cuda` extra, and no GPU."""

import importlib.util
import json

import pytest

from tests.support import commands

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra"
)
FUSED_PRODUCTS = {"norm_project", "project"}
FUSED_KIMI = FUSED_PRODUCTS | {"absorb", "paged_attention", "route", "experts_gate_up"}


def compile_for(module, *arguments):
    return commands.python("-m", f"tests.support.absent_card.{module}", *arguments).stdout


def engine_kernels(*arguments):
    steps = json.loads(compile_for("engine", *arguments))
    return {step: set(kernels) for step, kernels in steps.items()}


@pytest.mark.parametrize("card", ["sm_120", "sm_100"])
def test_every_kernel_compiles(card):
    assert "all kernels compiled" in compile_for("kernels", card)


@pytest.mark.parametrize(
    ("card", "flag"), [("sm_120", "--context-parallel"), ("sm_100", "--capture-collectives")]
)
def test_kimis_engine_compiles_for_eight_cards(card, flag):
    kernels = engine_kernels(card, "kimi-k2.6", "8", flag)
    assert kernels["DraftStep"] >= FUSED_PRODUCTS | {"build_tree"}
    assert kernels["VerifyStep"] >= FUSED_KIMI | {"experts_down"}
    assert "experts_finish" in kernels["DecodeStep"]  # a plain round's single token
    assert kernels["DecodeStep"] >= FUSED_KIMI | {"build_tree", "accept_tree", "write_entries"}
    assert "paged_attention" in kernels["PrefillStep"]


def test_a_dense_engine_compiles_with_the_fused_products():
    kernels = engine_kernels("sm_90", "qwen3-8b", "4")
    assert kernels["VerifyStep"] >= FUSED_PRODUCTS | {"paged_attention"}

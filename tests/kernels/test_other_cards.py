"""Compiles every kernel for cards that are not here. It needs the `cuda` extra, and no GPU."""

import importlib.util
import sys
from subprocess import run

import pytest

from tests.support import commands


@pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra"
)
@pytest.mark.parametrize("card", ["sm_120", "sm_100"])
def test_every_kernel_compiles(card):
    """In a process of its own, because it changes what JAX believes about the hardware."""
    command = [sys.executable, "-m", "tests.support.other_card", card]
    result = run(command, cwd=commands.ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "all kernels compiled" in result.stdout

"""Lets tests that are about something else run unchanged on a GPU."""

from contextlib import contextmanager
from unittest.mock import patch

from kdtree_jax import config
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.runner import buckets

_make_config = config.EngineConfig.make


def _with_a_cpus_steps(options, *, memory=None):
    if memory is not None:  # a plan for a named card, which is the same everywhere
        return _make_config(options, memory=memory)
    with (
        patch.object(buckets, "GPU_PREFILL_SIZES", buckets.CPU_PREFILL_SIZES),
        patch.object(config, "gpu_budgets", lambda _: buckets.CPU_BUDGETS),
    ):
        return _make_config(options)


@contextmanager
def as_on_a_cpu():
    """Tests count passes, rounds and preemptions, and a GPU's pass holds a whole toy prompt. They
    also count warnings, and on a GPU every float32 model gets one for running in XLA."""
    with (
        patch.object(config.EngineConfig, "make", _with_a_cpus_steps),
        patch.object(Blueprint, "warn_of_slow_ops", lambda _: None),
    ):
        yield

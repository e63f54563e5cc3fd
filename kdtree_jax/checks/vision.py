"""Runs the vision tower's attention in cuDNN beside its XLA form, on one device."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from kdtree_jax.checks.deadline import within
from kdtree_jax.checks.finding import Finding, brief
from kdtree_jax.checks.kernels import TOLERANCE, difference
from kdtree_jax.errors import HangError
from kdtree_jax.layers.patch_attention import patch_attention, patch_attention_backend
from kdtree_jax.layers.vision_config import VisionConfig
from kdtree_jax.loading.blueprint import Blueprint

_NAME = "image attention"
_PATCHES = 1024
_LIVE = 900
_FIX = "install the cuDNN that jax[cuda13] names, or pass --language-model-only"


def check_vision(blueprint: Blueprint, seconds: float) -> Iterator[Finding]:
    vision = blueprint.target.config.vision
    if not vision or patch_attention_backend(blueprint.target.runtime, vision.head_dim) != "cudnn":
        return
    try:
        error = within(seconds, partial(_difference, vision))
    except HangError:
        raise
    except Exception as failure:
        yield Finding("FAIL", _NAME, f"cuDNN failed ({brief(failure)})", _FIX)
        return
    if error > TOLERANCE:
        yield Finding("FAIL", _NAME, "cuDNN differs from XLA's result", _FIX)
    else:
        yield Finding("ok", _NAME, f"cuDNN is within {error:.2%} of XLA")


def _difference(vision: VisionConfig) -> float:
    shape = 3, _PATCHES, vision.heads, vision.head_dim
    q, k, v = np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16)
    attend = partial(jax.jit(patch_attention, static_argnums=4), q, k, v, np.int32(_LIVE))
    return difference(np.asarray(attend("cudnn")), np.asarray(attend("xla")))

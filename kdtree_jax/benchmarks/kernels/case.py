"""A problem that one op and its baselines are timed on."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

DEPTH = 7  # positions that Kimi's drafter scores
_ROTATED_BYTES = 200e6  # several times any L2
_MAX_ROTATION = 48

Inputs = tuple[Any, ...]
TorchBaseline = tuple[Callable[..., Any], list[Inputs]]  # a function, and its own inputs


class Case(NamedTuple):
    name: str
    inputs: list[Inputs]  # taken in turn
    jax: dict[str, Callable[..., Any]]  # by column; each must give the result of "XLA"
    moved_bytes: float = 0
    flops: float = 0
    # Each makes a baseline from the inputs.
    torch: Callable[..., TorchBaseline] | None = None
    flashinfer: Callable[..., TorchBaseline] | None = None
    host: Callable[..., Any] | None = None


def both(op: Callable[..., Any], **static: Any) -> dict[str, Callable[..., Any]]:
    return {
        name: partial(op, backend=b, **static) for name, b in (("ours", "mosaic"), ("XLA", "xla"))
    }


def rotation(moved_bytes: float) -> range:
    return range(min(math.ceil(_ROTATED_BYTES / moved_bytes), _MAX_ROTATION))


@partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)

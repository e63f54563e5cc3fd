"""A request's seed: an integer, a JAX key, or inside a user's jit a traced array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from kdtree_jax.errors import UserError, require_int

Words = tuple[UInt32[Array, ""], UInt32[Array, ""]]  # the low one first


def require_seed(value: Any) -> int | Words | None:
    """An integer if its value is known, and its two words if it is traced."""
    if value is None or _are_words(value):  # `dataclasses.replace` gives those back
        return value
    if not isinstance(value, jax.Array) or _is_a_known_integer(value):
        return require_int("seed", value, 0, 2**64 - 1)
    low, high = _words_of(value)
    return (low, high) if isinstance(low, jax.core.Tracer) else int(low) | int(high) << 32


def seed_words(seed: int) -> UInt32[np.ndarray, "2"]:
    """JAX has no 64-bit integers unless x64 is on."""
    return np.array([seed & 0xFFFFFFFF, seed >> 32], np.uint32)


def _are_words(value: Any) -> bool:
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return all(isinstance(w, jax.Array) and (w.shape, w.dtype) == ((), jnp.uint32) for w in value)


def _is_a_known_integer(value: Array) -> bool:
    is_integer = value.shape == () and jnp.issubdtype(value.dtype, jnp.integer)
    return is_integer and not isinstance(value, jax.core.Tracer)


def _words_of(seed: Array) -> Words:
    """With JAX's default generator, `jax.random.key(n)` is the seed n."""
    if seed.shape == () and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(seed)
        seed = data if data.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape == (2,) and seed.dtype == jnp.uint32:  # as `jax.random.PRNGKey` makes it
        return seed[1], seed[0]
    if seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return seed.astype(jnp.uint32), high.astype(jnp.uint32)
    raise UserError(
        f"seed must be an integer or one JAX key, got {seed.dtype}{list(seed.shape)}; "
        "for a seed in each row, pass a list with a SamplingParams for each"
    )

"""Arithmetic that several XLA twins share. It sums in true float32, whatever the inputs' dtype."""

from functools import partial, reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def rms_norm(
    x: Float[Array, "... width"], gain: Float[Array, "width"], eps: float
) -> Float[Array, "... width"]:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return normed.astype(x.dtype) * gain


def rotate(
    x: Float[Array, "B Q heads dim"], turns: Float32[Array, "B Q dim"], *, interleaved: bool
) -> Float[Array, "B Q heads dim"]:
    """RoPE, given each pair's cosine and then each pair's sine.

    Returns the pairs' first members, then their second members, whether or not x interleaves them.
    """
    cos, sin = jnp.split(turns[:, :, None], 2, -1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(x.dtype)


def sum_terms(
    terms: Float[Array, "T k hidden"], computed: Bool[Array, "T k"]
) -> Float32[Array, "T hidden"]:
    """Over a token's experts, as plain additions, which XLA folds into what follows."""
    terms = jnp.where(computed[..., None], terms, 0).astype(jnp.float32)
    return reduce(jnp.add, jnp.unstack(terms, axis=1))

"""Random weights, made directly on the devices. The values do not depend on the shard count."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from kdtree_jax.layers import int4
from kdtree_jax.layers.parameter import Role, named_parameters, sharding_of, with_values

_INT4_DEVIATION = 4.6  # of levels spread evenly over -8 to 7


def with_random_weights[M](model: M, mesh: Mesh, seed: int = 0) -> M:
    return with_values(model, dict(random_arrays(model, mesh, seed)))


def random_arrays(model: Any, mesh: Mesh, seed: int = 0) -> Iterator[tuple[str, Array]]:
    for name, weight in named_parameters(model).items():
        name_seed = zlib.crc32(name.encode(), seed) % 2**31
        sharding = sharding_of(weight, mesh)
        yield name, _random(name_seed, weight.role, weight.shape, weight.dtype, sharding)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _random(
    seed: Int[Array, ""],
    role: Role,
    shape: tuple[int, ...],
    dtype: jnp.dtype,
    sharding: NamedSharding,
) -> Array:
    """Matrices keep activations near unit size."""
    key = jax.random.key(seed)
    if role == "int4_words":
        values = lax.bitcast_convert_type(jax.random.bits(key, shape, jnp.uint32), jnp.int32)
    elif role == "token_offsets":
        values = jnp.zeros(shape, dtype)
    else:
        centre, spread = {
            "matrix": (0, (3 / shape[-1]) ** 0.5),
            "embedding": (0, 3**0.5),
            "gain": (1, 0.1),
            "bias": (0, 0.01),
            "int4_scales": ((shape[-1] * int4.GROUP) ** -0.5 / _INT4_DEVIATION, 1e-4),
        }[role]
        values = jax.random.uniform(key, shape, jnp.float32, centre - spread, centre + spread)
        if role == "matrix":  # published checkpoints hold bfloat16, the router's too
            values = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return lax.with_sharding_constraint(values.astype(dtype), sharding)

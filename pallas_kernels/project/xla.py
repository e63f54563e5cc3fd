"""The last product of either half of a layer, in plain JAX."""

import jax
from jaxtyping import Array, Float, Int32

from pallas_kernels.exact import sum_terms
from pallas_kernels.matmul import matmul


@jax.jit
def project(
    x: Float[Array, "T inputs"],
    weight: Float[Array, "outputs inputs"],
    terms: Float[Array, "T k outputs"] | None,
    expert_ids: Int32[Array, "T k"] | None,
) -> Float[Array, "T outputs"]:
    total = matmul(x, weight)
    if terms is not None and expert_ids is not None:
        total += sum_terms(terms, expert_ids >= 0)
    return total.astype(x.dtype)

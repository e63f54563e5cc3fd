"""Matrix products in plain JAX, each in the form that XLA runs fastest for its shape and device."""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backends import current_card

# A matrix in blocks of rows: a checkpoint's separate projections of one input, or their join.
RowBlocks = Sequence[Float[Array, "_ inputs"]]

_FEW_ROWS = 64
_MANY_INPUTS = 4096
_BLOCK_OUTPUTS = 64
_PART_INPUTS = 128


def contract(subscripts: str, x: Array, y: Array, out_dtype: DTypeLike | None = None) -> Array:
    """An einsum whose float32 is true float32, where a GPU would otherwise round to TF32."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=out_dtype)


def matmul_blocks(
    x: Float[Array, "... inputs"], weight: RowBlocks, out_dtype: DTypeLike | None = None
) -> Float[Array, "... outputs"]:
    """Joins the results, since joining the weights would copy them in every pass."""
    return jnp.concatenate([matmul(x, block, out_dtype) for block in weight], -1)


def matmul(
    x: Float[Array, "... inputs"],
    weight: Float[Array, "outputs inputs"],
    out_dtype: DTypeLike | None = None,
) -> Float[Array, "... outputs"]:
    rows = x.size // x.shape[-1]
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    if rows == 1 and out_dtype != x.dtype:
        # As a product, XLA would widen the whole weight to the result's dtype first.
        return (x[..., None, :].astype(out_dtype) * weight.astype(out_dtype)).sum(-1)
    if 1 < rows <= _FEW_ROWS and jax.default_backend() == "cpu":
        return _weight_first(x, weight, out_dtype)
    if 1 < rows <= _FEW_ROWS and (parts := _parts_that_fill_a_gpu(*weight.shape)) > 1:
        return _in_parts(x, weight, parts).astype(out_dtype)
    return contract("...i,oi->...o", x, weight, out_dtype)


def _weight_first(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"], out_dtype: DTypeLike
) -> Float[Array, "... outputs"]:
    # XLA's CPU kernel repacks its right operand, which for a tree's few rows takes longer than
    # the product. The barriers stop XLA from moving the weight back to that side.
    columns = lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = lax.optimization_barrier(contract("oi,in->on", weight, columns, out_dtype))
    return product.T.reshape(*x.shape[:-1], -1)


def _parts_that_fill_a_gpu(outputs: int, inputs: int) -> int:
    """cuBLAS gives a block 64 outputs and all the inputs, so few outputs leave most of it idle."""
    blocks = -(-outputs // _BLOCK_OUTPUTS)
    parts = 1
    multiprocessors = current_card().multiprocessors
    while 2 * parts * blocks <= multiprocessors and inputs % (2 * parts * _PART_INPUTS) == 0:
        parts *= 2
    return parts if inputs >= _MANY_INPUTS else 1


def _in_parts(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"], parts: int
) -> Float32[Array, "... outputs"]:
    """A batch of products over parts of the inputs. XLA folds their sum into what follows."""
    rows, columns = (array.reshape(-1, parts, x.shape[-1] // parts) for array in (x, weight))
    products = contract("npi,opi->pno", rows, columns, jnp.float32)
    return reduce(jnp.add, jnp.unstack(products)).reshape(*x.shape[:-1], -1)

"""The attention kernel's two matrix products, on each family of tensor core instruction."""

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

ROWS = 64
COLUMNS = 64  # of one swizzled tile in shared memory
# Both instructions keep a 64-row accumulator in this layout.
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)

PerRow = Float32[Array, "64"]
Sums = list[Float32[Array, "64 _"]]


def _nothing() -> None:
    pass


class Products(Protocol):
    keys: int  # in one tile
    shared_bytes: int  # that a block may use
    left: Any  # the layout of a left operand in registers

    def score(
        self, q: Float[Array, "64 key_dim"], keys: Any, meanwhile: Callable[[], None]
    ) -> Float32[Array, "64 keys"]:
        """`q @ keys.T`. It calls `meanwhile` as soon as the tensor cores can take more work."""

    def add(
        self, sums: Sums, weights: Any, values: list[Any], meanwhile: Callable[[], None] = ...
    ) -> Sums:
        """Adds `weights @ values[i]` to `sums[i]`. The operands are in shared memory."""


class Wgmma:
    """Hopper's asynchronous instruction, which reads shared memory by itself."""

    keys = 64
    shared_bytes = 227 * 1024
    left: Any = MATRIX

    def score(
        self, q: Float[Array, "64 key_dim"], keys: Any, meanwhile: Callable[[], None]
    ) -> Float32[Array, "64 keys"]:
        def run(scores: Any) -> Array:
            plgpu.wgmma(scores, q, keys.transpose((1, 0)))
            meanwhile()
            return scores[...]

        return pl.run_scoped(run, plgpu.ACC((ROWS, self.keys), jnp.float32))

    def add(
        self, sums: Sums, weights: Any, values: list[Any], meanwhile: Callable[[], None] = _nothing
    ) -> Sums:
        def run(accumulators: list[Any]) -> None:
            for accumulator, part in zip(accumulators, values, strict=True):
                plgpu.wgmma(accumulator, weights, part)
            meanwhile()

        return pl.run_state(run)([plgpu.ACC.init(total) for total in sums])


class Mma:
    """The instruction that every supported GPU has, within an RTX PRO 6000's shared memory."""

    keys = 32
    shared_bytes = 99 * 1024
    left: Any = plgpu.Layout.MMA_LHS(jnp.bfloat16)

    def score(
        self, q: Float[Array, "64 key_dim"], keys: Any, meanwhile: Callable[[], None]
    ) -> Float32[Array, "64 keys"]:
        meanwhile()
        return _mma(zeros(self.keys), q, keys.transpose((1, 0)))

    def add(
        self, sums: Sums, weights: Any, values: list[Any], meanwhile: Callable[[], None] = _nothing
    ) -> Sums:
        meanwhile()
        weights = plgpu.load(weights, layout=self.left)
        return [_mma(total, weights, part) for total, part in zip(sums, values, strict=True)]


def swizzled(*shape: int) -> Any:
    """Shared memory for bfloat16 operands."""
    columns = min(shape[-1], COLUMNS)
    transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def per_row(value: float) -> PerRow:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), PER_ROW)


def across(values: Array, columns: int) -> Array:
    """Each row's value, in all its columns."""
    return lax.broadcast_in_dim(values, (ROWS, columns), [0])


def zeros(columns: int) -> Float32[Array, "64 columns"]:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def _mma(total: Float32[Array, "64 N"], left: Float[Array, "64 K"], right: Any) -> Array:
    return plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16)))

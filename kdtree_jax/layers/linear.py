"""A projection and RMSNorm, as modules."""

from flax import nnx
from jaxtyping import Array, Float

from kdtree_jax.layers.parameter import declare
from kdtree_jax.sharding import Axes
from pallas_kernels.exact import rms_norm
from pallas_kernels.matmul import matmul


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: str, axes: Axes = (None, None)) -> None:
        self.weight = declare((outputs, inputs), dtype, axes)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return matmul(x, self.weight[...])


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: str) -> None:
        self.weight = declare((width,), dtype, (None,), "gain")
        self.eps = eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return rms_norm(x, self.weight[...], self.eps)

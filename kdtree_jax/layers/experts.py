"""The routed experts' weights. They stay packed."""

from flax import nnx

from kdtree_jax.layers.parameter import declare
from kdtree_jax.sharding import Axes
from pallas_kernels.experts import Matrices
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed


class StackedLinear(nnx.Module):
    """One projection of every expert."""

    def __init__(
        self, shape: tuple[int, int, int], axes: Axes, dtype: str, *, packed: bool
    ) -> None:
        self.packed = packed
        experts, outputs, inputs = shape
        axes = ("experts", *axes)
        if packed:
            words = inputs // PER_WORD
            groups = inputs // GROUP
            self.weight_packed = declare((experts, outputs, words), "int32", axes, "int4_words")
            self.weight_scale = declare((experts, outputs, groups), "bfloat16", axes, "int4_scales")
        else:
            self.weight = declare(shape, dtype, axes)

    def matrices(self) -> Matrices:
        if self.packed:
            return Packed(self.weight_packed[...], self.weight_scale[...])
        return self.weight[...]


class Experts(nnx.Module):
    def __init__(self, count: int, hidden: int, width: int, dtype: str, *, packed: bool) -> None:
        self.gate_proj = StackedLinear((count, width, hidden), ("ffn", None), dtype, packed=packed)
        self.up_proj = StackedLinear((count, width, hidden), ("ffn", None), dtype, packed=packed)
        self.down_proj = StackedLinear((count, hidden, width), (None, "ffn"), dtype, packed=packed)

    def matrices(self) -> tuple[Matrices, Matrices, Matrices]:
        return self.gate_proj.matrices(), self.up_proj.matrices(), self.down_proj.matrices()

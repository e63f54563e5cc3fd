"""The SwiGLU block, whose gate and up become one product on a GPU."""

from flax import nnx
from jax.sharding import Mesh

from kdtree_jax.layers.linear import Linear, RMSNorm
from kdtree_jax.layers.prepare import JoinedLinear
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream, after_norm, out_of_block
from pallas_kernels.backends import Backend
from pallas_kernels.matmul import RowBlocks


class FeedForward(nnx.Module):
    def __init__(self, hidden: int, width: int, runtime: Runtime) -> None:
        self.runtime = runtime
        self.gate_proj = Linear(hidden, width, runtime.dtype, ("ffn", None))
        self.up_proj = Linear(hidden, width, runtime.dtype, ("ffn", None))
        self.down_proj = Linear(width, hidden, runtime.dtype, (None, "ffn"))

    def __call__(self, norm: RMSNorm, stream: Stream, backend: Backend) -> Stream:
        inputs = after_norm(norm, stream, gate_up=self.gate_and_up(), backend=backend)
        return out_of_block(
            inputs.stream, inputs.activations, self.down_proj, self.runtime, backend
        )

    def gate_and_up(self) -> RowBlocks:
        return [self.gate_proj.weight[...], self.up_proj.weight[...]]

    def prepared(self, mesh: Mesh) -> "PreparedFeedForward":
        return PreparedFeedForward(self, mesh)


class PreparedFeedForward(FeedForward):
    def __init__(self, source: FeedForward, mesh: Mesh) -> None:
        self.runtime = source.runtime
        self.gate_up = JoinedLinear([source.gate_proj, source.up_proj], mesh)
        self.down_proj = source.down_proj

    def gate_and_up(self) -> RowBlocks:
        return [self.gate_up.weight[...]]

"""A cluster computes one tile of tokens and outputs, and each of its blocks a share of the sum.

A layer's matrices have too few outputs to fill the GPU with whole sums. The shares are added
through shared memory in a fixed order, so results repeat bit for bit.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import lanes
from pallas_kernels.attention.products import swizzled
from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import overlapping
from pallas_kernels.wide.tiles import STEP, STRIP, TOKENS, WideTiles

_PADDING = 8  # keeps different tokens' sums in different banks


@partial(jax.jit, static_argnames=("out_dtype", "tiles"))
def multiply(
    x: Float[Array, "T inputs"],
    weight: Float[Array, "outputs inputs"] | None,
    gate_up: Float[Array, "2*ffn inputs"] | None,
    *,
    out_dtype: DTypeLike,
    tiles: WideTiles,
) -> tuple[Any, Any]:
    """The product with `weight`, and the SwiGLU activations of that with `gate_up`."""
    tokens = len(x)
    out_type = (
        None if weight is None else jax.ShapeDtypeStruct((tokens, len(weight)), out_dtype),
        None if gate_up is None else jax.ShapeDtypeStruct((tokens, len(gate_up) // 2), x.dtype),
    )
    operands = [swizzled(tiles.stages, rows, STEP) for rows in (TOKENS, tiles.rows)]
    sums = plgpu.SMEM((TOKENS, tiles.rows + _PADDING), jnp.float32)
    cluster = {"cluster": (tiles.cluster,), "cluster_names": ("member",)}
    [out] = gpu_kernel(
        partial(_multiply_kernel, tiles),
        out_type=[out_type],
        scratch_types=[
            plgpu.RefUnion(operands, sums),
            plgpu.Barrier(num_arrivals=2 if gate_up is None else 3, num_barriers=tiles.stages),
        ],
        grid=(_count(weight, tiles) + _count(gate_up, tiles), pl.cdiv(tokens, TOKENS)),
        grid_names=("rows", "tokens"),
        kernel_name="wide_project",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            reduction_scratch_bytes=0,
        ),
        **(cluster if tiles.cluster > 1 else {}),
    )(x, weight, gate_up)
    return out


def _count(matrix: Any, tiles: WideTiles) -> int:
    return 0 if matrix is None else matrix.shape[0] // tiles.rows


def _multiply_kernel(
    tiles: WideTiles, x: Any, weight: Any, gate_up: Any, out: Any, shared: Any, filled: Any
) -> None:
    block = _Block(tiles, x, shared, filled, parts=1 if gate_up is None else 2)
    tile = lax.axis_index("rows")
    plain = _count(weight, tiles)
    if weight is not None:
        pl.when(tile < plain)(lambda: block.project(weight, tile, out[0]))
    if gate_up is not None:
        pl.when(tile >= plain)(lambda: block.activate(gate_up, tile - plain, out[1]))
    if tiles.cluster > 1:
        lanes.synchronize_cluster()  # a block's shared memory must outlast the others' reads


class _Block:
    def __init__(self, tiles: WideTiles, x: Any, shared: Any, filled: Any, parts: int) -> None:
        self.tiles = tiles
        self.x = x
        (self.token_stages, self.row_stages), self.sums = shared
        self.filled = filled
        self.member = lax.axis_index("member") if tiles.cluster > 1 else 0
        self.tokens = min(TOKENS, x.shape[0])
        self.first_token = overlapping(lax.axis_index("tokens"), self.tokens, x.shape[0])
        self.part = tiles.rows // parts  # rows in one copy; gate's and up's are far apart

    def project(self, weight: Any, tile: Array, out: Any) -> None:
        rows = self.tiles.rows
        self.multiply(weight, [tile * rows + first for first in range(0, rows, self.part)])
        self.write(out.at[:, pl.ds(tile * rows, rows)], lambda token: self.total(token, 0, rows))

    def activate(self, gate_up: Any, tile: Array, out: Any) -> None:
        half = self.part

        def activations(token: Array) -> Array:
            gate, up = self.total(token, 0, half), self.total(token, half, half)
            return gate / (1 + jnp.exp(-gate)) * up

        self.multiply(gate_up, [tile * half, tile * half + out.shape[1]])
        self.write(out.at[:, pl.ds(tile * half, half)], activations)

    def write(self, out: Any, strip_from: Callable[[Array], Array]) -> None:
        """The cluster's blocks take the strips in turn."""

        @pl.loop(self.member, self.tokens // STRIP, step=self.tiles.cluster)
        def _strip(strip: Array) -> None:
            token = strip * STRIP
            out[pl.ds(self.first_token + token, STRIP)] = strip_from(token).astype(out.dtype)

    def multiply(self, matrix: Any, first_rows: list[Array]) -> None:
        """Leaves this block's share in `sums`. `first_rows` are those of its copies."""
        tiles = self.tiles
        steps = self.x.shape[1] // STEP
        begin, end = (lax.div((self.member + i) * steps, tiles.cluster) for i in (0, 1))

        def fetch(index: Array) -> None:
            slot = lax.rem(index, tiles.stages)
            columns = pl.ds((begin + index) * STEP, STEP)
            copy = partial(plgpu.copy_gmem_to_smem, barrier=self.filled.at[slot])
            for side, first in enumerate(first_rows):
                place = self.row_stages.at[slot, pl.ds(side * self.part, self.part)]
                copy(matrix.at[pl.ds(first, self.part), columns], place)
            # A tile's spare rows hold anything. Having the copy fill them with zeros is slower.
            tokens = self.x.at[pl.ds(self.first_token, self.tokens), columns]
            copy(tokens, self.token_stages.at[slot, : self.tokens])

        def accumulate(sums: Any) -> Array:
            @pl.loop(0, end - begin)
            def _step(index: Array) -> None:
                slot = lax.rem(index, tiles.stages)
                plgpu.barrier_wait(self.filled.at[slot])
                rows = self.row_stages.at[slot].transpose((1, 0))
                plgpu.wgmma(sums, self.token_stages.at[slot], rows)
                plgpu.wgmma_wait(1)  # which frees the slot of the step before
                ahead = index + tiles.stages - 1
                pl.when(begin + ahead < end)(lambda: fetch(ahead))

            return sums[...]

        pl.loop(0, jnp.minimum(end - begin, tiles.stages - 1))(fetch)
        sums = pl.run_scoped(accumulate, plgpu.ACC((TOKENS, tiles.rows), jnp.float32))
        self.sums[:, : tiles.rows] = sums
        if tiles.cluster > 1:
            lanes.synchronize_cluster()

    def total(self, token: Array, first: int, width: int) -> Array:
        cluster = self.tiles.cluster
        shares = [plgpu.cluster_ref(self.sums, {"member": i}) for i in range(cluster)]
        place = pl.ds(token, STRIP), pl.ds(first, width)
        return reduce(jnp.add, [share[place] for share in (shares if cluster > 1 else [self.sums])])

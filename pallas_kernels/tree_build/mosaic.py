"""The tree builder in Mosaic GPU: one block a request, the frontier in registers. It needs x64."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import LANES, one_warp
from pallas_kernels.tree_build import frontier
from pallas_kernels.tree_build.frontier import Frontier, i32
from pallas_kernels.trees import PAD, Tree


class _Search(NamedTuple):
    waiting: Frontier
    actual: Int32[Array, ""]
    ancestors: Int32[Array, "slots"]  # of the newest node
    found: Int32[Array, ""]  # 0 if that node is padding


@partial(jax.jit, static_argnames=("budget", "logw_dtype"))
def build_tree(
    top_log_probs: Float32[Array, "B D K"],
    top_token_ids: Int32[Array, "B D K"],
    root_token_ids: Int32[Array, "B"],
    child_rows: Int32[Array, "B D K"] | None = None,
    *,
    budget: int,
    logw_dtype: DTypeLike,
) -> Tree:
    batch, nodes = len(root_token_ids), budget + 1
    per_node = jax.ShapeDtypeStruct((batch, nodes), jnp.int32)
    slots = pl.cdiv(nodes, LANES) * LANES
    types = dict.fromkeys(Tree._fields, per_node) | {
        "visibility": jax.ShapeDtypeStruct((batch, nodes, slots), jnp.int32),
        "logw": jax.ShapeDtypeStruct((batch, nodes), logw_dtype),
        "actual": jax.ShapeDtypeStruct((batch,), jnp.int32),
    }
    links = () if child_rows is None else (child_rows,)
    outputs = gpu_kernel(
        _build_tree_kernel,
        out_type=tuple(types.values()),
        grid=(batch,),
        grid_names=("request",),
        kernel_name="build_tree",
        # The default lowering cannot reinterpret a scalar's bits. No warp waits for another.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )(top_log_probs, top_token_ids, root_token_ids, *links)
    tree = Tree(*outputs)
    return tree._replace(visibility=tree.visibility[..., :nodes] != 0)


def _build_tree_kernel(log_probs: Any, token_ids: Any, root_token_ids: Any, *others: Any) -> None:
    """`others` are `child_rows`, if the tree is conditioned, and then the outputs."""
    request = lax.axis_index("request")
    tree: Any = Tree(*others[-len(Tree._fields) :])
    _, nodes, width = tree.visibility.shape
    slots = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=one_warp())
    candidates = frontier.Candidates(lambda d, k: log_probs[request, d, k], *log_probs.shape[1:])
    if len(others) > len(tree):
        candidates = candidates._replace(child_row=lambda d, k: others[0][request, d, k])

    def store(node: Any, token: Any, depth: Any, parent: Any, logw: Any) -> None:
        tree.node_token_ids[request, node] = token
        tree.node_depths[request, node] = depth
        tree.parents[request, node] = parent
        tree.next_token[request, node] = i32(PAD)
        tree.next_sibling[request, node] = i32(PAD)
        tree.logw[request, node] = logw.astype(tree.logw.dtype)

    def store_visibility(node: Any, ancestors: Array, found: Array) -> None:
        tree.visibility[request, node] = jnp.where(slots == node, i32(1), ancestors * found)

    def grow(node: Array, carry: _Search) -> _Search:
        waiting, new = frontier.pop(carry.waiting, node, slots, candidates)
        # A row is stored one pop late, so that the pop hides the wait for its parent's row.
        store_visibility(node - i32(1), carry.ancestors, carry.found)
        ancestors = plgpu.load(
            tree.visibility.at[request, new.parent], layout=one_warp(), optimized=False
        )
        found = jnp.where(new.found, i32(1), i32(0))
        store(
            node,
            token=jnp.where(new.found, token_ids[request, new.position, new.rank], i32(PAD)),
            depth=(new.position + i32(1)) * found,
            parent=jnp.where(new.found, new.parent, i32(PAD)),
            logw=new.logw,
        )

        @pl.when(new.found & (new.rank == 0))
        def _link_parent() -> None:
            tree.next_token[request, new.source] = node

        @pl.when(new.found & (new.rank > 0))
        def _link_sibling() -> None:
            tree.next_sibling[request, new.source] = node

        return _Search(waiting, carry.actual + found, ancestors, found)

    store(i32(0), root_token_ids[request], i32(0), i32(PAD), np.float64(0))
    start = _Search(frontier.start(slots, candidates), jnp.int32(1), slots * i32(0), jnp.int32(1))
    end = lax.fori_loop(i32(1), i32(nodes), grow, start)
    store_visibility(i32(nodes - 1), end.ancestors, end.found)
    tree.actual[request] = end.actual

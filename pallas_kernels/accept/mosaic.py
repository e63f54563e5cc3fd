"""The accept walk in Mosaic GPU: one block a request, following the links with scalar loads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int32

from pallas_kernels.accept import walk
from pallas_kernels.launch import gpu_kernel
from pallas_kernels.trees import PAD


@jax.jit
def accept_tree(
    token_ids: Int32[Array, "B Q"],
    next_token: Int32[Array, "B Q"],
    next_sibling: Int32[Array, "B Q"],
    target_token_ids: Int32[Array, "B Q"],
) -> tuple[Int32[Array, "B Q"], Int32[Array, "B Q"], Int32[Array, "B"]]:
    """Returns the path, the proposed tokens and their length."""
    batch = len(token_ids)
    per_node = jax.ShapeDtypeStruct(token_ids.shape, jnp.int32)
    return gpu_kernel(
        _accept_tree_kernel,
        out_type=(per_node, per_node, jax.ShapeDtypeStruct((batch,), jnp.int32)),
        grid=(batch,),
        grid_names=("request",),
        kernel_name="accept_tree",
    )(token_ids, next_token, next_sibling, target_token_ids)


def _accept_tree_kernel(*refs: Any) -> None:
    *inputs, path, proposed, length = refs
    request, nodes = lax.axis_index("request"), path.shape[1]

    def reader(ref: Any) -> walk.Reader:
        # Under shard_map a bare load is typed as varying and nothing else in a kernel is, which
        # the loop's carry check rejects. Any arithmetic drops the mark.
        return lambda node: ref[request, node] + 0

    links = walk.Links._make([*map(reader, inputs), nodes])

    def record(state: walk.Walk) -> walk.Walk:
        path[request, state.length - 1] = state.node
        proposed[request, state.length - 1] = links.target_token(state.node)
        return state

    end = lax.while_loop(
        lambda state: walk.has_candidate(links, state),
        lambda state: record(walk.step(links, state)),
        record(walk.start(links)),
    )
    length[request] = end.length

    @pl.loop(end.length, nodes)
    def _pad(index: Array) -> None:
        path[request, index] = jnp.int32(PAD)
        proposed[request, index] = jnp.int32(PAD)

"""The tree builder in plain JAX. It needs x64."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels.tree_build import frontier
from pallas_kernels.tree_build.frontier import Frontier
from pallas_kernels.trees import PAD, Tree
from pallas_kernels.varying import varying_like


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
    inputs = top_log_probs, top_token_ids, root_token_ids, child_rows
    tree = jax.vmap(partial(_build_one, budget))(*inputs)
    return tree._replace(logw=tree.logw.astype(logw_dtype))


def _build_one(
    budget: int,
    log_probs: Float32[Array, "D K"],
    token_ids: Int32[Array, "D K"],
    root_token_id: Int32[Array, ""],
    child_rows: Int32[Array, "D K"] | None,
) -> Tree:
    slots = jnp.arange(budget + 1, dtype=jnp.int32)
    rows, topk = log_probs.shape
    candidates = frontier.Candidates(lambda d, k: log_probs[d, k], rows, topk)
    if child_rows is not None:
        candidates = candidates._replace(child_row=lambda d, k: child_rows[d, k])
    padding = jnp.full_like(slots, PAD)
    root_only = Tree(
        node_token_ids=padding.at[0].set(root_token_id),
        node_depths=jnp.zeros_like(slots),
        parents=padding,
        next_token=padding,
        next_sibling=padding,
        visibility=slots[:, None] == slots,
        logw=jnp.full(slots.shape, -jnp.inf, jnp.float64).at[0].set(0.0),
        actual=jnp.int32(1),
    )

    def grow(node: Array, carry: tuple[Frontier, Tree]) -> tuple[Frontier, Tree]:
        waiting, tree = carry
        waiting, new = frontier.pop(waiting, node, slots, candidates)
        here = new.found & (slots == node)
        at_source = new.found & (slots == new.source)
        ancestors = new.found & tree.visibility[new.parent]
        return waiting, Tree(
            node_token_ids=jnp.where(here, token_ids[new.position, new.rank], tree.node_token_ids),
            node_depths=jnp.where(here, new.position + 1, tree.node_depths),
            parents=jnp.where(here, new.parent, tree.parents),
            next_token=jnp.where(at_source & (new.rank == 0), node, tree.next_token),
            next_sibling=jnp.where(at_source & (new.rank > 0), node, tree.next_sibling),
            visibility=tree.visibility.at[node].set(ancestors | (slots == node)),
            logw=jnp.where(here, new.logw, tree.logw),
            actual=tree.actual + new.found,
        )

    carry = (frontier.start(slots, candidates), root_only)
    carry = varying_like(carry, *jax.tree.leaves((log_probs, token_ids, root_token_id, child_rows)))
    return lax.fori_loop(jnp.int32(1), jnp.int32(budget + 1), grow, carry)[1]

"""Ends each tree at the node whose probability no longer pays for its cost.

A best-first tree starts with every smaller one, so cutting it is padding its last nodes. Padded
nodes read no expert, and that is most of what a node costs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels import Tree
from pallas_kernels.trees import PAD


def probabilities(tree: Tree) -> Float32[Array, "B Q"]:
    """The drafter's, that each node is accepted. The root's is 1, and padding's 0."""
    live = jnp.arange(tree.logw.shape[1]) < tree.actual[:, None]
    return jnp.where(live, jnp.exp(tree.logw), 0).astype(jnp.float32)


def nodes_worth_keeping(
    probabilities: Float32[Array, "*B Q"], prices: Float32[Array, "*B Q"]
) -> Int32[Array, "*B"]:
    """The count that gives the most tokens less their price. It takes numpy's arrays too."""
    return (probabilities - prices).cumsum(-1).argmax(-1) + 1


def cut_tree(tree: Tree, prices: Float32[Array, "B Q"]) -> Tree:
    """`prices` are in tokens. What no longer has a token or a link is never visited."""
    kept = jnp.minimum(nodes_worth_keeping(probabilities(tree), prices), tree.actual)[:, None]
    return tree._replace(
        node_token_ids=jnp.where(jnp.arange(prices.shape[1]) < kept, tree.node_token_ids, PAD),
        next_token=jnp.where(tree.next_token < kept, tree.next_token, PAD),
        next_sibling=jnp.where(tree.next_sibling < kept, tree.next_sibling, PAD),
        actual=kept[:, 0].astype(jnp.int32),
    )

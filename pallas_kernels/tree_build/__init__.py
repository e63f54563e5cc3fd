"""Best-first draft tree construction."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from pallas_kernels.backends import Backend, ChosenBackend, choose_backend
from pallas_kernels.checks import Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.tree_build import mosaic, xla
from pallas_kernels.tree_build.frontier import MAX_BUDGET, MAX_ROWS
from pallas_kernels.trees import Tree
from pallas_kernels.varying import varying_like


def build_tree_backend(backend: Backend) -> ChosenBackend:
    return choose_backend("build_tree", backend)


@recordable
def build_tree(
    top_log_probs: Float32[Array, "B D K"],
    top_token_ids: Int[Array, "B D K"],
    root_token_ids: Int[Array, "B"],
    *,
    budget: int,
    child_rows: Int[Array, "B D K"] | None = None,
    backend: Backend = "auto",
) -> Tree:
    """Picks the `budget` likeliest prefixes of D draft positions.

    Args:
        top_log_probs: each position's K best log-probabilities, in descending order.
        top_token_ids: their tokens, distinct within a position.
        root_token_ids: the token of node 0.
        budget: nodes besides the root, from 0 to 512.
        child_rows: conditions each node's scores on its parent. The D rows are then lists of
            siblings, with the root's children in row 0, and this gives the row that holds each
            candidate's children, or -1 for none. By default it is always the next row.
        backend: "mosaic", "xla", or "auto" for Mosaic wherever it can run.

    The search runs in float64. Equal keys leave in insertion order, and a NaN or infinite key
    never enters. `logw` is float64 if x64 is on, and is otherwise rounded after the search.
    """
    check = Arguments("build_tree")
    inputs = [
        check.array("top_log_probs", top_log_probs, "B D K", jnp.float32),
        check.integers("top_token_ids", top_token_ids, "B D K"),
        check.integers("root_token_ids", root_token_ids, "B"),
    ]
    if child_rows is not None:
        child_rows = check.integers("child_rows", child_rows, "B D K")
        rows = check.static_int("child_rows' D", child_rows.shape[1], 1, MAX_ROWS)
        inputs.append(jnp.where((child_rows >= 0) & (child_rows < rows), child_rows, rows))
    budget = check.static_int("budget", budget, 0, MAX_BUDGET)
    build = {"mosaic": mosaic.build_tree, "xla": xla.build_tree}[build_tree_backend(backend)]
    callers_float = jax.dtypes.canonicalize_dtype(jnp.float64)
    with jax.enable_x64(True):
        tree = build(*inputs, budget=budget, logw_dtype=callers_float)
    if child_rows is not None:  # the back ends take a node's row for its depth
        tree = tree._replace(node_depths=tree.visibility.sum(-1, dtype=jnp.int32) - 1)
    return varying_like(tree, *inputs)

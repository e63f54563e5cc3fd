"""A round: draft, build, verify, accept and commit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.commit import emit, extend_caches, extend_drafter_cache
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.tree_cut import cut_tree
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import NO_PAGE, AttentionMetadata
from kdtree_jax.layers.sampler import Choice
from kdtree_jax.targets.protocol import TargetPass
from pallas_kernels import Tree, accept_tree, build_tree
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.trees import PAD


class RoundResult(NamedTuple):
    """N is the longest path's length. Both [B, N] arrays are padded with -1 past `counts`."""

    tokens: Int32[Array, "B N"]
    counts: Int32[Array, "B"]
    path: Int32[Array, "B N"]  # the node after which the target chose each token
    tree: Tree
    choice: Choice | None = None  # what the target chose along the path, with no padding


def run_round(
    weights: Weights, state: DecodeState, shape: TreeShape
) -> tuple[DecodeState, RoundResult]:
    caches, (rows, result, _) = weights.run_sharded(partial(_round, shape, False), *state)
    return DecodeState(caches, rows), result


def run_rounds[Kept](
    weights: Weights,
    state: DecodeState,
    shape: TreeShape,
    count: int,
    keep: Callable[[Rows, RoundResult], Kept],
) -> tuple[DecodeState, Kept]:
    """Stacks what `keep` takes from each round.

    Plain rounds do not read the drafter's cache, so it catches up once, after the last.
    """
    postponed = shape.budget == 0 and bool(weights.tap_ids)

    def step(state: DecodeState, _: None) -> tuple[DecodeState, tuple[Kept, Array | None]]:
        caches, (rows, result, taps) = weights.run_sharded(
            partial(_round, shape, postponed), *state
        )
        roots = jnp.stack(taps)[:, :, 0] if postponed else None
        return DecodeState(caches, rows), (keep(rows, result), roots)

    (caches, rows), (kept, taps) = lax.scan(step, state, length=count)
    if taps is not None:
        before = rows._replace(lengths=state.rows.lengths)
        counts = rows.lengths - before.lengths
        caches, _ = weights.run_sharded(_catch_up, caches, (before, taps, counts))
    return DecodeState(caches, rows), kept


def _catch_up(
    weights: Weights,
    caches: Caches,
    inputs: tuple[Rows, Float[Array, "rounds taps B hidden"], Int32[Array, "B"]],
) -> tuple[Caches, None]:
    """A row that ends or waits stays so for the step, so its tokens are in the first rounds."""
    rows, taps, counts = inputs
    by_layer = jnp.unstack(jnp.moveaxis(taps, 0, 2))
    return extend_drafter_cache(
        weights, caches, rows.page_table, rows.lengths, by_layer, counts
    ), None


class LiveRows(NamedTuple):
    rows: Rows  # an idle row's length is 0 here, so that it reads no page
    running: Bool[Array, "B"]


# Each node's choice, and its entries and taps by layer.
PerNode = tuple[Choice, Sequence[Float[Array, "B Q width"]], Sequence[Float[Array, "B Q hidden"]]]
# The rows, the result, and the path's taps.
Outcome = tuple[Rows, RoundResult, Sequence[Float[Array, "B N hidden"]]]


def _round(
    shape: TreeShape, postponed: bool, weights: Weights, caches: Caches, rows: Rows
) -> tuple[Caches, Outcome]:
    live = live_rows(rows, shape)
    tree = draft_tree(shape, weights, caches, live)
    out = verify(weights, caches, live, tree)
    with jax.named_scope("verify"):
        positions = live.rows.lengths[:, None] + tree.node_depths + 1
        choice = choose_tokens(weights.target, out.hidden, positions, rows, tree, rows.barred)
    per_node = choice, out.kv, out.taps
    return accept_and_commit(shape, weights, caches, rows, live.running, tree, per_node, postponed)


def live_rows(rows: Rows, shape: TreeShape) -> LiveRows:
    running = (rows.status == Status.RUNNING) & _has_pages(rows, shape.longest_path)
    return LiveRows(rows._replace(lengths=jnp.where(running, rows.lengths, 0)), running)


def draft_tree(shape: TreeShape, weights: Weights, caches: Caches, live: LiveRows) -> Tree:
    rows = live.rows
    backend = weights.target.runtime.kernel_backend
    with jax.named_scope("draft"):
        log_probs, token_ids = _draft(shape, weights, caches, rows)
    with jax.named_scope("build"):
        roots = jnp.take_along_axis(rows.tokens, rows.lengths[:, None], 1)[:, 0]
        tree = build_tree(log_probs, token_ids, roots, budget=shape.budget, backend=backend)
        return tree if rows.prices is None else cut_tree(tree, rows.prices)


def verify(weights: Weights, caches: Caches, live: LiveRows, tree: Tree) -> TargetPass:
    rows = live.rows
    with jax.named_scope("verify"):
        node_ids = jnp.where(live.running[:, None], tree.node_token_ids, PAD)
        metadata = AttentionMetadata(
            rows.page_table, rows.lengths, tree.node_depths, tree.visibility
        )
        return weights.target(node_ids, caches.target, metadata, weights.tap_ids)


def accept_and_commit(
    shape: TreeShape,
    weights: Weights,
    caches: Caches,
    rows: Rows,
    running: Bool[Array, "B"],
    tree: Tree,
    per_node: PerNode,
    postponed: bool = False,
) -> tuple[Caches, Outcome]:
    """If `postponed`, the drafter's cache does not get the path's taps."""
    backend = weights.target.runtime.kernel_backend
    choice, target_kv, taps = per_node
    with jax.named_scope("accept"):
        accepted = accept_tree(tree, choice.tokens, backend=backend)
        path = accepted.accepted_path[:, : shape.longest_path]
    with jax.named_scope("commit"):
        proposed, taps = jax.tree.map(partial(_on_path, path), (choice, taps))
        offered = jnp.where(running, accepted.commit_len, 0)
        rows, counts = emit(rows, proposed, offered)
        if shape.budget:
            rows = _retry_without_drafts(rows, running, tree)
        due = () if postponed else taps
        caches, rows = extend_caches(weights, caches, rows, target_kv, due, counts, path)

    emitted = jnp.arange(shape.longest_path) < counts[:, None]
    tokens = jnp.where(emitted, proposed.tokens, PAD)
    result = RoundResult(tokens, counts, jnp.where(emitted, path, PAD), tree, proposed)
    return caches, (rows, result, taps)


def _has_pages(rows: Rows, longest_path: int) -> Bool[Array, "B"]:
    """Whether a row has the pages for all that a round may write. If not, it sits the round out."""
    most = jnp.minimum(longest_path, rows.output_limits - rows.output_lengths)
    column = (rows.lengths + most - 1) // PAGE_SIZE
    return jnp.take_along_axis(rows.page_table, column[:, None], 1, mode="clip")[:, 0] != NO_PAGE


def _retry_without_drafts(rows: Rows, ran: Bool[Array, "B"], tree: Tree) -> Rows:
    """A NaN in any node spreads over its whole tree, since a masked weight of 0 times NaN is NaN.

    So a row fails only on a tree that is its root alone, which is where plain decoding fails.
    """
    retry = ran & (rows.status == Status.NON_FINITE) & (tree.actual > 1)
    return rows._replace(
        status=jnp.where(retry, jnp.int32(Status.RUNNING), rows.status),
        skips_draft=jnp.where(ran, retry, rows.skips_draft),
    )


def _draft(
    shape: TreeShape, weights: Weights, caches: Caches, rows: Rows
) -> tuple[Float32[Array, "B D K"], Int32[Array, "B D K"]]:
    if weights.drafter is None or shape.budget == 0:
        nothing = jnp.zeros((len(rows.lengths), 1, 1), jnp.int32)
        return nothing.astype(jnp.float32), nothing
    log_probs, token_ids = weights.drafter.propose(
        weights.target, caches.drafter, rows.page_table, rows.tokens, rows.lengths, shape.topk
    )
    return jnp.where(rows.skips_draft[:, None, None], -jnp.inf, log_probs), token_ids


def _on_path(path: Int32[Array, "B N"], per_node: Array) -> Array:
    """[B, Q, ...] -> [B, N, ...]. Padding picks the root."""
    return per_node[jnp.arange(len(path))[:, None], jnp.maximum(path, 0)]

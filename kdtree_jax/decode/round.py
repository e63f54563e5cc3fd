"""A round: draft a tree, verify it, choose the target's tokens, and commit the right path."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.commit import emit, extend_caches
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.tree_cut import cut_tree
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.layers.cache import NO_PAGE, AttentionMetadata
from kdtree_jax.layers.sampler import Choice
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


class Verified(NamedTuple):
    """What the target computed at each node."""

    hidden: Float[Array, "B Q hidden"]  # its final state
    kv: Float[Array, "layers B Q width"]  # its cache entries
    taps: tuple[Float[Array, "B Q hidden"], ...]  # the layers' outputs that the drafter reads


Nodes = tuple[Int32[Array, "B Q"], AttentionMetadata]  # their tokens, and what they see
Outcome = tuple[Rows, RoundResult]


def run_round(
    weights: Weights, state: DecodeState, shape: TreeShape
) -> tuple[DecodeState, RoundResult]:
    """The whole round as one program. The engine runs the same stages as programs of their own."""

    def on_each_shard(weights: Weights, caches: Caches, rows: Rows) -> tuple[Caches, Outcome]:
        tree = draft_tree(shape, weights, caches, rows)
        verified = verify(shape, weights, caches, rows, tree)
        choice = choose_at_nodes(weights, rows, tree, verified.hidden)
        return commit(shape, weights, caches, rows, tree, verified, choice)

    caches, (rows, result) = weights.run_sharded(on_each_shard, *state)
    return DecodeState(caches, rows), result


def draft_tree(
    shape: TreeShape,
    weights: Weights,
    caches: Caches,
    rows: Rows,
    prices: Float32[Array, "B Q"] | None = None,
) -> Tree:
    """With `prices`, each tree ends at the last node that is worth its price."""
    rows, _ = _running(rows, shape)
    backend = weights.target.runtime.kernel_backend
    with jax.named_scope("draft"):
        log_probs, token_ids, child_rows = _draft(shape, weights, caches, rows)
    with jax.named_scope("build"):
        roots = jnp.take_along_axis(rows.tokens, rows.lengths[:, None], 1)[:, 0]
        tree = build_tree(
            log_probs, token_ids, roots, budget=shape.budget, child_rows=child_rows, backend=backend
        )
        return tree if prices is None else cut_tree(tree, prices)


def nodes_to_verify(shape: TreeShape, rows: Rows, tree: Tree) -> Nodes:
    rows, running = _running(rows, shape)
    metadata = AttentionMetadata(rows.page_table, rows.lengths, tree.node_depths, tree.visibility)
    return jnp.where(running[:, None], tree.node_token_ids, PAD), metadata


@jax.named_scope("verify")
def verify(shape: TreeShape, weights: Weights, caches: Caches, rows: Rows, tree: Tree) -> Verified:
    node_ids, metadata = nodes_to_verify(shape, rows, tree)
    out = weights.target(node_ids, caches.target, metadata, weights.tap_ids)
    return Verified(out.hidden, jnp.stack(out.kv), out.taps)


@jax.named_scope("choose")
def choose_at_nodes(
    weights: Weights,
    rows: Rows,
    tree: Tree,
    hidden: Float[Array, "B Q hidden"],
    barred: Int32[Array, "B Q words"] | None = None,
) -> Choice:
    """The target's own token after each node."""
    positions = rows.lengths[:, None] + tree.node_depths + 1
    return choose_tokens(weights.target, hidden, positions, rows, tree, barred)


def commit(
    shape: TreeShape,
    weights: Weights,
    caches: Caches,
    rows: Rows,
    tree: Tree,
    verified: Verified,
    choice: Choice,
    reached: Bool[Array, "B Q"] | None = None,
) -> tuple[Caches, Outcome]:
    """Accepts the longest path that the target agrees with, emits its tokens and caches it.

    A path takes only nodes that are `reached`. A row whose root is not sits the round out.
    """
    _, running = _running(rows, shape)
    walked = tree
    if reached is not None:
        running &= reached[:, 0]
        walked = tree._replace(node_token_ids=jnp.where(reached, tree.node_token_ids, PAD))
    with jax.named_scope("accept"):
        backend = weights.target.runtime.kernel_backend
        accepted = accept_tree(walked, choice.tokens, backend=backend)
        path = accepted.accepted_path[:, : shape.longest_path]
    with jax.named_scope("commit"):
        proposed, taps = jax.tree.map(partial(_on_path, path), (choice, verified.taps))
        rows, counts = emit(rows, proposed, offered=jnp.where(running, accepted.commit_len, 0))
        if shape.budget:
            rows = _retry_without_drafts(rows, running, tree)
        caches, rows = extend_caches(weights, caches, rows, verified.kv, taps, counts, path)

    emitted = jnp.arange(shape.longest_path) < counts[:, None]
    tokens = jnp.where(emitted, proposed.tokens, PAD)
    result = RoundResult(tokens, counts, jnp.where(emitted, path, PAD), tree, proposed)
    return caches, (rows, result)


def _running(rows: Rows, shape: TreeShape) -> tuple[Rows, Bool[Array, "B"]]:
    """Which rows take part in a round. The others get a length of 0, so that they read no page."""
    running = (rows.status == Status.RUNNING) & _has_pages(rows, shape.longest_path)
    return rows._replace(lengths=jnp.where(running, rows.lengths, 0)), running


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


def _draft(shape: TreeShape, weights: Weights, caches: Caches, rows: Rows) -> Proposal:
    if weights.drafter is None or shape.budget == 0:
        nothing = jnp.zeros((len(rows.lengths), 1, 1), jnp.int32)
        return Proposal(nothing.astype(jnp.float32), nothing)
    history = caches.drafter, rows.page_table, rows.tokens, rows.lengths
    proposal = weights.drafter.propose(weights.target, *history, shape.topk, rows.sampler)
    log_probs = jnp.where(rows.skips_draft[:, None, None], -jnp.inf, proposal.log_probs)
    return proposal._replace(log_probs=log_probs)


def _on_path(path: Int32[Array, "B N"], per_node: Array) -> Array:
    """[B, Q, ...] -> [B, N, ...]. Padding picks the root."""
    return per_node[jnp.arange(len(path))[:, None], jnp.maximum(path, 0)]

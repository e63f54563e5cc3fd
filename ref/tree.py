"""Best-first draft trees, built with a heap."""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

PAD = -1


class Node(NamedTuple):
    token_id: int
    depth: int
    parent: int
    logw: float


class Tree(NamedTuple):
    """A padded batch. Every field is [B, Q] but `visibility` [B, Q, Q] and `actual` [B]."""

    node_token_ids: np.ndarray
    node_depths: np.ndarray
    parents: np.ndarray
    next_token: np.ndarray
    next_sibling: np.ndarray
    visibility: np.ndarray
    logw: np.ndarray
    actual: np.ndarray


_PADDING = Node(token_id=PAD, depth=0, parent=PAD, logw=-math.inf)


def best_first(
    log_probs: np.ndarray, token_ids: np.ndarray, child_rows: np.ndarray, root: int, budget: int
) -> list[Node]:
    """One request's nodes in pop order, from three [D, K] tables whose rows are siblings."""
    table: list[list[float]] = log_probs.astype(np.float64).tolist()
    rows, topk = log_probs.shape
    heap: list[tuple[float, int, int, int, int]] = []
    insertion = itertools.count()

    def push(logw: float, parent: int, row: int, rank: int) -> None:
        if math.isfinite(logw):
            heapq.heappush(heap, (-logw, next(insertion), parent, row, rank))

    nodes = [Node(root, depth=0, parent=PAD, logw=0.0)]
    push(0.0 + table[0][0], parent=0, row=0, rank=0)
    while heap and len(nodes) <= budget:
        negated, _, parent, row, rank = heapq.heappop(heap)
        logw, siblings = -negated, table[row]
        nodes.append(Node(int(token_ids[row, rank]), nodes[parent].depth + 1, parent, logw))
        if rank + 1 < topk:
            push((logw - siblings[rank]) + siblings[rank + 1], parent, row, rank + 1)
        if 0 <= (below := int(child_rows[row, rank])) < rows:
            push(logw + table[below][0], len(nodes) - 1, below, rank=0)
    return nodes


def visibility(parents: np.ndarray) -> np.ndarray:
    """[Q] -> [Q, Q]: row i is true at i and its ancestors."""
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent != PAD:
            visible[node] |= visible[parent]
    return visible


def links(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[Q] -> each node's first child [Q] and next sibling [Q]."""
    first_child, next_sibling = np.full((2, len(parents)), PAD, np.int32)
    for node, parent in reversed(list(enumerate(parents))):
        if parent != PAD:
            next_sibling[node], first_child[parent] = first_child[parent], node
    return first_child, next_sibling


def build_tree(
    top_log_probs: np.ndarray,
    top_token_ids: np.ndarray,
    root_token_ids: np.ndarray,
    budget: int,
    child_rows: np.ndarray | None = None,
) -> Tree:
    """Builds a batch from [B, D, K] tables and the roots [B].

    `child_rows` names the row of each candidate's children, which by default is the next one.
    """
    if child_rows is None:
        next_rows = 1 + np.arange(top_log_probs.shape[1])
        child_rows = np.broadcast_to(next_rows[:, None], top_log_probs.shape)
    requests = zip(top_log_probs, top_token_ids, child_rows, root_token_ids.tolist(), strict=True)
    trees = [_pad(best_first(*request, budget), budget + 1) for request in requests]
    return Tree(*map(np.stack, zip(*trees, strict=True)))


def _pad(nodes: list[Node], size: int) -> Tree:
    *integers, logw = zip(*nodes, *[_PADDING] * (size - len(nodes)), strict=True)
    token_ids, depths, parents = np.array(integers, np.int32)
    actual = np.array(len(nodes), np.int32)
    return Tree(
        token_ids, depths, parents, *links(parents), visibility(parents), np.array(logw), actual
    )

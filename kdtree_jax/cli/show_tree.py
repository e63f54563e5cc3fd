"""Draws one request's draft tree as text."""

import math
from collections.abc import Callable, Iterator

from kdtree_jax.cli.command import note
from kdtree_jax.client.client import RoundObserver
from kdtree_jax.decode.round import RoundResult
from kdtree_jax.text import Tokenizer


def tree_printer(tokenizer: Tokenizer | None) -> RoundObserver:
    def label(token_id: int) -> str:
        return str(token_id) if tokenizer is None else repr(tokenizer.decode([token_id]))

    return lambda number, result: note(draw_round(number, result, label))


def draw_round(number: int, result: RoundResult, label: Callable[[int], str]) -> str:
    """`result` is one row. Stars mark the accepted path. Numbers are draft probabilities."""
    tree = result.tree
    count = int(result.counts)
    tokens = result.tokens[:count].tolist()
    path = result.path[:count].tolist()

    def children(node: int) -> Iterator[int]:
        child = int(tree.next_token[node])
        while child >= 0:
            yield child
            child = int(tree.next_sibling[child])

    def lines(node: int, indent: str) -> Iterator[str]:
        for child in children(node):
            token = int(tree.node_token_ids[child])
            last = tree.next_sibling[child] < 0
            star = "*" if child in path or (node == path[-1] and token == tokens[-1]) else "─"
            branch = "└" if last else "├"
            probability = math.exp(tree.logw[child])
            yield f"{indent}{branch}─{star} {label(token)} {probability:.2f}"
            yield from lines(child, indent + ("    " if last else "│   "))

    heading = f"round {number}: emitted {' '.join(map(label, tokens))}"
    return "\n".join([heading, f"* {label(int(tree.node_token_ids[0]))}", *lines(0, "  ")])

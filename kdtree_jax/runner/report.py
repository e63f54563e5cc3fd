"""What a step tells the host. It is one array, so that it takes one copy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from kdtree_jax.decode.state import Status
from kdtree_jax.decode.tree_cut import probabilities
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.layers.sampler import Choice
from pallas_kernels import Tree

# N is the longest path. The columns below, and then the scores, are given for each place on it.
Report = Int32[Array, "B N columns"]
_STATUS, _COUNT, _TOKEN, _NODE, _TREE_SIZE, _PROMISED, _SCORES = range(7)


class RowReport(NamedTuple):
    status: int
    tokens: list[int]  # none if the row had ended, or was waiting
    scores: Int32[np.ndarray, "tokens 1+2*K"]  # for `read_scores`
    drafts: int  # the nodes that were verified, besides the root


class RoundOutcomes(NamedTuple):
    """What `auto` learns from."""

    paths: Int32[np.ndarray, "rows N"]  # the accepted nodes from the root, then -1
    whole: Bool[np.ndarray, "rows"]  # the row ran, and no stop or limit cut its path short
    nodes: Int32[np.ndarray, "rows"]  # in its tree; 0 if it did not run
    promised: Float32[np.ndarray, "rows"]  # the tokens that the drafter's probabilities add up to


def make_report(
    status: Int32[Array, "B"],
    counts: Int32[Array, "B"],
    choice: Choice,
    path: Int32[Array, "B N"],
    tree: Tree | None = None,
) -> Report:
    """The first `counts` of each row's N choices were emitted."""
    nodes = jnp.ones_like(counts) if tree is None else tree.actual
    promised = jnp.ones(len(counts), jnp.float32) if tree is None else probabilities(tree).sum(1)
    of_tree = nodes[:, None], lax.bitcast_convert_type(promised, jnp.int32)[:, None]
    columns = jnp.broadcast_arrays(status[:, None], counts[:, None], choice.tokens, path, *of_tree)
    logprobs = jnp.zeros(path.shape, jnp.float32) if choice.logprobs is None else choice.logprobs
    scores = pack_scores(Scores(logprobs, choice.top_logprobs, choice.top_ids))
    return jnp.concatenate([jnp.stack(columns, -1), scores], -1)


def read_rows(report: Int32[np.ndarray, "B N columns"]) -> list[RowReport]:
    first = report[:, 0]
    columns = first[:, _STATUS], first[:, _COUNT], report[:, :, _TOKEN], first[:, _TREE_SIZE]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        RowReport(status, tokens[:count], report[row, :count, _SCORES:], nodes - 1)
        for row, (status, count, tokens, nodes) in enumerate(rows)
    ]


def read_outcomes(report: Int32[np.ndarray, "rows N columns"]) -> RoundOutcomes:
    first = report[:, 0]
    ran = first[:, _COUNT] > 0
    return RoundOutcomes(
        paths=report[:, :, _NODE],
        whole=ran & (first[:, _STATUS] == Status.RUNNING),
        nodes=first[:, _TREE_SIZE] * ran,
        promised=first[:, _PROMISED].view(np.float32),
    )


def pack_scores(scores: Scores) -> Int32[Array, "*rows 1+2*K"]:
    parts = scores.logprobs[..., None], scores.top_logprobs, scores.top_ids
    words = [lax.bitcast_convert_type(part, jnp.int32) for part in parts if part is not None]
    return jnp.concatenate(words, -1)


def read_scores(words: Int32[np.ndarray, "tokens 1+2*K"]) -> Scores:
    """As numpy arrays."""
    floats: Any = words.view(np.float32)
    first_id = 1 + words.shape[1] // 2
    top_ids: Any = words[:, first_id:]
    return Scores(floats[:, 0], floats[:, 1:first_id], top_ids)

"""What a step tells the host. It is one array, so that it takes one copy."""

from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from kdtree_jax.decode.state import Status
from kdtree_jax.decode.tree_cut import probabilities
from kdtree_jax.engine.auto.acceptance import RoundOutcomes
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.layers.sampler import Choice
from pallas_kernels import Tree

# For each of the N places on a row's path: its row's status and count, the token, the node, the
# size and the promise of its tree, and then the scores.
Report = Int32[Array, "B N columns"]
Reports = Int32[Array, "passes B N columns"]
_SCORES = 6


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


class RowReport(NamedTuple):
    """All that one row did in a step."""

    status: int
    counts: list[int]  # of new tokens in each pass; 0 where it had ended or was waiting
    tokens: list[int]
    scores: Int32[np.ndarray, "tokens 1+2*K"]  # for `read_scores`

    def cut(self, tokens: int) -> "RowReport":
        """As if it had stalled after so many tokens."""
        ends = np.minimum(np.cumsum(self.counts), tokens)
        counts = np.diff(ends, prepend=0).tolist()
        return RowReport(Status.RUNNING, counts, self.tokens[:tokens], self.scores[:tokens])


class StepReport:
    """Reads all passes at once. Row by row and round by round, the host could not keep up."""

    def __init__(self, reports: Reports) -> None:
        """Waits for their step."""
        self._columns = np.asarray(reports)
        self._statuses = self._columns[:, :, 0, 0]
        self._counts = self._columns[:, :, 0, 1]
        self._paths = self._columns[..., 3]
        self._emitted = np.arange(self._paths.shape[-1]) < self._counts[..., None]

    def rows(self) -> list[RowReport]:
        emitted = self._columns.swapaxes(0, 1)[self._emitted.swapaxes(0, 1)]
        tokens = emitted[:, 2].tolist()
        spans = pairwise([0, *self._counts.sum(0).cumsum().tolist()])
        columns = zip(self._statuses[-1].tolist(), self._counts.T.tolist(), spans, strict=True)
        return [
            RowReport(status, counts, tokens[start:end], emitted[start:end, _SCORES:])
            for status, counts, (start, end) in columns
        ]

    def outcomes(self, rows: list[int]) -> RoundOutcomes:
        emitted = self._emitted[:, rows]
        ran = emitted[..., 0]
        first = self._columns[:, rows, 0]
        return RoundOutcomes(
            paths=np.where(emitted, self._paths[:, rows], -1),
            whole=ran & (self._statuses[:, rows] == Status.RUNNING),
            nodes=first[..., 4] * ran,
            promised=first[..., 5].view(np.float32),
        )

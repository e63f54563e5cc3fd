"""What a step tells the host. It is one array, so that it takes one copy."""

from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from kdtree_jax.decode.state import Rows, Status, window

Report = Int32[Array, "B 2+3*N"]
Reports = Int32[Array, "passes B 2+3*N"]


class RowReport(NamedTuple):
    """All that one row did in a step."""

    status: int
    counts: list[int]  # of new tokens, in each pass up to the one that ended the row
    tokens: list[int]
    logprobs: list[float]  # zeros from a step without the sampler


class StepReport:
    """Reads all passes at once. Row by row and round by round, the host could not keep up."""

    def __init__(self, reports: np.ndarray) -> None:
        self._statuses, self._counts = reports[..., 0], reports[..., 1]
        self._tokens, self._paths, logprobs = np.split(reports[..., 2:], 3, -1)
        self._logprobs = logprobs.view(np.float32)
        self._emitted = np.arange(self._tokens.shape[-1]) < self._counts[..., None]

    def rows(self) -> list[RowReport]:
        emitted = self._emitted.swapaxes(0, 1)
        tokens, logprobs = (
            a.swapaxes(0, 1)[emitted].tolist() for a in (self._tokens, self._logprobs)
        )
        passes = 1 + (self._statuses[:-1] == Status.RUNNING).sum(0)
        spans = pairwise([0, *self._counts.sum(0).cumsum().tolist()])
        columns = self._statuses[-1].tolist(), self._counts.T.tolist(), passes.tolist(), spans
        return [
            RowReport(status, counts[:ran], tokens[start:end], logprobs[start:end])
            for status, counts, ran, (start, end) in zip(*columns, strict=True)
        ]

    def accepted_nodes(self, rows: list[int]) -> list[list[int]]:
        """In each pass, of those `rows` that no stop or limit cut short. Roots are among them."""
        uncut = self._emitted[:, rows] & (self._statuses[:, rows, None] == Status.RUNNING)
        return [
            paths[kept].tolist() for paths, kept in zip(self._paths[:, rows], uncut, strict=True)
        ]

    def uncut_rounds(self, rows: list[int]) -> int:
        return int((self._statuses[:, rows] == Status.RUNNING).sum())

    def accepted_drafts(self, rows: list[int]) -> int:
        return int(self._emitted[:, rows, 1:].sum())


def make_report(rows: Rows, counts: Int32[Array, "B"], path: Int32[Array, "B N"]) -> Report:
    """Of the last `counts` tokens of each row."""
    newest = rows.prompt_lengths + rows.output_lengths - counts, counts, path.shape[1]
    logprobs = jnp.zeros_like(path)
    if rows.logprobs is not None:
        logprobs = lax.bitcast_convert_type(window(rows.logprobs, *newest), jnp.int32)
    return jnp.column_stack([rows.status, counts, window(rows.tokens, *newest), path, logprobs])


def read_reports(reports: Reports) -> StepReport:
    """Waits for their step."""
    return StepReport(np.asarray(reports))

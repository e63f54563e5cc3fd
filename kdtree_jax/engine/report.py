"""What a step tells the host. It is one array, so that it takes one copy."""

from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from kdtree_jax.decode.state import Status
from kdtree_jax.layers.sampler import Choice

Report = Int32[Array, "B 2+3*N"]
Reports = Int32[Array, "passes B 2+3*N"]


def make_report(
    status: Int32[Array, "B"], counts: Int32[Array, "B"], choice: Choice, path: Int32[Array, "B N"]
) -> Report:
    """The first `counts` of each row's N choices were emitted."""
    logprobs = jnp.zeros_like(path)
    if choice.logprobs is not None:
        logprobs = lax.bitcast_convert_type(choice.logprobs, jnp.int32)
    return jnp.column_stack([status, counts, choice.tokens, path, logprobs])


class RowReport(NamedTuple):
    """All that one row did in a step."""

    status: int
    counts: list[int]  # of new tokens in each pass; 0 where it had ended or was waiting
    tokens: list[int]
    logprobs: list[float]  # zeros from a step without the sampler


class StepReport:
    """Reads all passes at once. Row by row and round by round, the host could not keep up."""

    def __init__(self, reports: Reports) -> None:
        """Waits for their step."""
        columns = np.asarray(reports)
        self._statuses = columns[..., 0]
        self._counts = columns[..., 1]
        self._tokens, self._paths, logprobs = np.split(columns[..., 2:], 3, -1)
        self._logprobs = logprobs.view(np.float32)
        self._emitted = np.arange(self._tokens.shape[-1]) < self._counts[..., None]

    def rows(self) -> list[RowReport]:
        emitted = self._emitted.swapaxes(0, 1)
        tokens = self._tokens.swapaxes(0, 1)[emitted].tolist()
        logprobs = self._logprobs.swapaxes(0, 1)[emitted].tolist()
        spans = pairwise([0, *self._counts.sum(0).cumsum().tolist()])
        columns = zip(self._statuses[-1].tolist(), self._counts.T.tolist(), spans, strict=True)
        return [
            RowReport(status, counts, tokens[start:end], logprobs[start:end])
            for status, counts, (start, end) in columns
        ]

    def ran_every_round(self, rows: list[int]) -> bool:
        return bool(self._counts[-1, rows].any())

    def accepted_nodes(self, rows: list[int]) -> list[list[int]]:
        """In each pass, of those `rows` that no stop or limit cut short. Roots are among them."""
        uncut = self._emitted[:, rows] & (self._statuses[:, rows, None] == Status.RUNNING)
        return [
            paths[kept].tolist() for paths, kept in zip(self._paths[:, rows], uncut, strict=True)
        ]

    def uncut_rounds(self, rows: list[int]) -> int:
        return int((self._emitted[:, rows, 0] & (self._statuses[:, rows] == Status.RUNNING)).sum())

    def accepted_drafts(self, rows: list[int]) -> int:
        return int(self._emitted[:, rows, 1:].sum())

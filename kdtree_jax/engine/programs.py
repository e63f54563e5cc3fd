"""The engine's compiled steps. Each updates its state in place, and none waits for the device."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled
from jaxtyping import Array, Int32

from kdtree_jax.decode.prefill import prefill_chunk
from kdtree_jax.decode.round import RoundResult, run_rounds
from kdtree_jax.decode.state import DecodeState, Rows, new_rows
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.engine.buckets import Rounds
from kdtree_jax.engine.compile.compiler import start_compiling
from kdtree_jax.engine.report import Report, Reports, make_report
from kdtree_jax.engine.rows import row_inputs
from kdtree_jax.engine.sequence import Sequence

# A prefill chunk's length, or a round's tree.
Pass = int | TreeShape
Outcome = tuple[DecodeState, Reports, RoundResult | None]  # the result has a leading axis too
# Such a round's kernels leave most of a GPU idle, and their buffers are small. With one node, the
# host takes longer to launch concurrent graphs than the device takes to run them.
_FEW_NODES = range(2, 65)


class Programs:
    """Counts compile time apart. `sampled` picks the programs that hold the sampler."""

    def __init__(
        self,
        weights: Weights,
        caches: Caches,
        max_model_len: int,
        *,
        rounds: Rounds,
        with_trees: bool,
    ) -> None:
        self.compile_seconds, self.rounds = 0.0, rounds
        self._row_inputs = partial(row_inputs, weights, max_model_len)
        self._with_trees, self._on_gpu = with_trees, weights.on_gpu
        self._replicated = NamedSharding(weights.mesh, PartitionSpec())
        # Flattening NNX modules on every call would take longer than a small model's round.
        # Rows carry the stop ids, so models that differ only in those share their programs.
        self._arrays, self._structure = jax.tree.flatten(replace(weights, stop_token_ids=()))
        self._cache_shapes = self._shapes(caches)
        self._started: dict[Hashable, Future[Compiled]] = {}

    def new_rows(self, requests: list[Sequence | None]) -> Rows:
        """None stands for an idle slot."""
        return self._wait(self._new_rows(len(requests)))(*self._row_inputs(requests))

    def insert(self, rows: Rows, slot: int, new: Rows) -> Rows:
        """Overwrites the rows from `slot` on."""
        program = self._wait(self._insert(len(rows.status), len(new.status)))
        return program(rows, np.array(slot, np.int32), new)

    def run(self, state: DecodeState, size: Pass, *, sampled: bool) -> Outcome:
        """One prefill chunk, or a step's rounds."""
        return self._wait(self._pass(len(state.status), size, sampled))(self._arrays, state)

    def prepare(
        self, batch: int, chunks: Iterable[int], shapes: Iterable[TreeShape], *, sampled: bool
    ) -> None:
        """Starts compiling all that a batch needs, without waiting for it."""
        for chunk in chunks:
            self._pass(1, chunk, sampled)
        for shape in shapes:
            self._pass(batch, shape, sampled)
        self._new_rows(1)
        self._new_rows(batch)
        self._insert(batch, 1)

    def finish_compiling(self) -> None:
        for future in list(self._started.values()):
            self._wait(future)

    def _new_rows(self, batch: int) -> Future[Compiled]:
        return self._start(new_rows, batch, lambda: self._shapes(self._row_inputs([None] * batch)))

    def _insert(self, batch: int, count: int) -> Future[Compiled]:
        def arguments() -> tuple[Rows, Any, Rows]:
            slot = self._shapes(np.array(0, np.int32))
            return self._row_shapes(batch), slot, self._row_shapes(count)

        return self._start(_insert, (batch, count), arguments, donated=(0,))

    def _pass(self, batch: int, size: Pass, sampled: bool) -> Future[Compiled]:
        key = _pass, (batch, size, sampled)
        if key in self._started:
            return self._started[key]
        state = DecodeState(self._cache_shapes, self._row_shapes(batch))
        placed = jax.tree.map(lambda shape: shape.sharding, state)
        rounds = self.rounds.at(size.budget) if isinstance(size, TreeShape) else 0
        return self._start(
            *key,
            lambda: (self._shapes(self._arrays), state),
            static=(self._structure, size, rounds, sampled, self._with_trees),
            donated=(1,),
            out_shardings=(placed, self._replicated, self._replicated),
            concurrent=isinstance(size, TreeShape) and batch * (size.budget + 1) in _FEW_NODES,
        )

    def _start(
        self,
        step: Callable[..., Any],
        sizes: Hashable,
        arguments: Callable[[], tuple[Any, ...]],
        static: tuple[Hashable, ...] = (),
        donated: tuple[int, ...] = (),
        out_shardings: Any = None,
        concurrent: bool = False,
    ) -> Future[Compiled]:
        if (step, sizes) not in self._started:
            with self._timed():
                self._started[step, sizes] = start_compiling(
                    step,
                    static,
                    arguments(),
                    donated=donated,
                    out_shardings=out_shardings or self._replicated,
                    on_gpu=self._on_gpu,
                    concurrent=concurrent,
                )
        return self._started[step, sizes]

    def _wait(self, future: Future[Compiled]) -> Compiled:
        if not future.done():
            with self._timed():
                future.exception()
        if future.exception() is not None:
            self._started.clear()  # so that a later call tries again
        return future.result()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def _row_shapes(self, batch: int) -> Rows:
        return self._shapes(jax.eval_shape(new_rows, *self._row_inputs([None] * batch)))

    def _shapes(self, arrays: Any) -> Any:
        """What is not placed on the devices yet goes whole to each."""

        def shape(array: Any) -> jax.ShapeDtypeStruct:
            sharding = array.sharding if getattr(array, "committed", False) else self._replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(shape, arrays)


def _pass(
    structure: Any,
    size: Pass,
    rounds: int,
    sampled: bool,
    with_trees: bool,
    arrays: list[Array],
    state: DecodeState,
) -> Outcome:
    weights, given = jax.tree.unflatten(structure, arrays), state.rows
    if not sampled:
        state = state._replace(rows=given._replace(sampler=None, logprobs=None))

    def keep(rows: Rows, result: RoundResult) -> tuple[Report, RoundResult | None]:
        return make_report(rows, result.counts, result.path), result if with_trees else None

    if isinstance(size, TreeShape):
        (caches, rows), (reports, results) = run_rounds(weights, state, size, rounds, keep)
    else:
        (caches, rows), results = prefill_chunk(weights, state, size), None
        no_path = jnp.zeros_like(rows.status)[:, None]
        reports = make_report(rows, rows.output_lengths, no_path)[None]
    if not sampled:  # rows keep their sampler, so that a batch can change programs between rounds
        rows = rows._replace(sampler=given.sampler, logprobs=given.logprobs)
    return DecodeState(caches, rows), reports, results


def _insert(rows: Rows, slot: Int32[Array, ""], new: Rows) -> Rows:
    return jax.tree.map(
        partial(lax.dynamic_update_slice_in_dim, start_index=slot, axis=0), rows, new
    )

"""What the engine runs on the device. A step's fields are static, and name its program.

Each takes the weights, the state and the host's inputs, and returns the new state and a report.
A slot or page that is out of range marks padding: it reads as idle, and writes to it are dropped.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.commit import emit
from kdtree_jax.decode.packed_prefill import Tiles, prefill_tiles
from kdtree_jax.decode.round import RoundResult, run_rounds
from kdtree_jax.decode.score import score_tiles
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers import context_parallel
from kdtree_jax.layers.cache import Pages
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.layers.sampler import Choice
from kdtree_jax.runner.buckets import Batch, Mode
from kdtree_jax.runner.report import Report, Reports, make_report, pack_scores
from pallas_kernels.attention.geometry import PAGE_SIZE


class DeviceState(NamedTuple):
    caches: Caches
    slots: Rows  # a row for each slot. The page table is the host's, and comes with every step
    hidden: Float[Array, "tiles 64 hidden"]  # the final states of the last prefill pass


@dataclass(frozen=True)
class PrefillStep:
    tiles: int

    def __call__(
        self, weights: Weights, state: DeviceState, tiles: Tiles
    ) -> tuple[DeviceState, Int32[Array, "tiles"]]:
        """Its report only gives the host something to wait for."""
        caches, hidden = prefill_tiles(weights, state.caches, tiles)
        hidden = state.hidden.at[: self.tiles].set(hidden)
        return DeviceState(caches, state.slots, hidden), tiles.starts


@dataclass(frozen=True)
class ScoreStep:
    """Scores the token after each state of the last prefill pass."""

    tiles: int

    def __call__(
        self, weights: Weights, state: DeviceState, next_ids: Int32[Array, "tiles 64"]
    ) -> tuple[DeviceState, Int32[Array, "tiles 64 1+2*K"]]:
        def score(weights: Weights, caches: Caches, inputs: Any) -> tuple[Caches, Scores]:
            return caches, score_tiles(weights.target, *inputs)

        inputs = state.hidden[: self.tiles], next_ids
        caches, scores = weights.run_sharded(score, state.caches, inputs)
        return state._replace(caches=caches), pack_scores(scores)


class PageCopy(NamedTuple):
    source: Int32[Array, ""]
    destination: Int32[Array, ""]


@dataclass(frozen=True)
class CopyStep:
    def __call__(
        self, weights: Weights, state: DeviceState, copy: PageCopy
    ) -> tuple[DeviceState, None]:
        caches, _ = weights.run_sharded(_copy_page, state.caches, copy)
        return state._replace(caches=caches), None


class NewRow(NamedTuple):
    slot: Int32[Array, "1"]
    tile: Int32[Array, "1"]  # of the last prefill pass, with the row's last token
    row: Rows
    barred: Int32[Array, "1 1 words"] | None = None  # by its grammar


@dataclass(frozen=True)
class StartStep:
    """Chooses the token after a finished prefill, and puts the row in its slot."""

    mode: Mode
    masked: bool = False

    def __call__(
        self, weights: Weights, state: DeviceState, new: NewRow
    ) -> tuple[DeviceState, Reports]:
        last = state.hidden[new.tile, (new.row.lengths - 1) % PAGE_SIZE][:, None]
        inputs = last, _in_mode(new.row, self.mode), new.barred
        caches, choice = weights.run_sharded(_choose_next, state.caches, inputs)
        row, counts = emit(new.row, choice, offered=jnp.ones(1, jnp.int32))
        slots = jax.tree.map(partial(_scatter, new.slot), state.slots, row)
        report = make_report(row.status, counts, choice, path=jnp.zeros((1, 1), jnp.int32))
        return DeviceState(caches, slots, state.hidden), report[None]


class BatchRows(NamedTuple):
    slots: Int32[Array, "B"]
    page_table: Int32[Array, "B P"]
    prices: Float32[Array, "B Q"] | None = None
    barred: Int32[Array, "B 1 words"] | None = None  # by the masks that its rows hold


@dataclass(frozen=True)
class DecodeStep:
    """Gathers some slots into a batch, runs a few rounds, and writes the rows back.

    In a masked batch, each row holds one mask for all of them.
    """

    batch: Batch
    shape: TreeShape
    rounds: int
    with_trees: bool
    cuts: bool = False  # whether its inputs have prices

    def __call__(
        self, weights: Weights, state: DeviceState, batch: BatchRows
    ) -> tuple[DeviceState, tuple[Reports, RoundResult | None]]:
        rows = gather_rows(state, batch, self.batch.mode)
        report = partial(report_round, with_trees=self.with_trees)
        (caches, rows), reports = run_rounds(
            weights, DecodeState(state.caches, rows), self.shape, self.rounds, report
        )
        return store_rows(state._replace(caches=caches), batch, rows), reports


class Rewind(NamedTuple):
    slot: Int32[Array, "1"]
    length: Int32[Array, "1"]  # of the output that stays


@dataclass(frozen=True)
class RewindStep:
    """Drops the end of a row's output. Its tokens and cache entries will be overwritten."""

    def __call__(
        self, weights: Weights, state: DeviceState, to: Rewind
    ) -> tuple[DeviceState, None]:
        batch = BatchRows(to.slot, state.slots.page_table[:1])
        row = gather_rows(state, batch)
        row = row._replace(
            lengths=row.prompt_lengths + to.length - 1,
            output_lengths=to.length,
            status=jnp.full_like(row.status, Status.RUNNING),
        )
        return store_rows(state, batch, row), None


def gather_rows(state: DeviceState, batch: BatchRows, mode: Mode = Mode.GREEDY) -> Rows:
    slots = state.slots
    rows = jax.tree.map(lambda field: field.take(batch.slots, 0, mode="clip"), slots)
    status = jnp.where(batch.slots < len(slots.status), rows.status, jnp.int32(Status.IDLE))
    rows = rows._replace(
        status=status, page_table=batch.page_table, prices=batch.prices, barred=batch.barred
    )
    return _in_mode(rows, mode)


def store_rows(state: DeviceState, batch: BatchRows, rows: Rows) -> DeviceState:
    changed: dict[str, Any] = {
        name: _scatter(batch.slots, getattr(state.slots, name), getattr(rows, name))
        for name in ("tokens", "lengths", "output_lengths", "status", "skips_draft")
    }
    return state._replace(slots=state.slots._replace(**changed))


def report_round(
    rows: Rows, result: RoundResult, *, with_trees: bool
) -> tuple[Report, RoundResult | None]:
    assert result.choice is not None
    report = make_report(rows.status, result.counts, result.choice, result.path, result.tree)
    return report, result._replace(choice=None) if with_trees else None


def with_fields_of(mode: Mode, rows: Rows) -> Rows:
    """Without the groups of settings that this mode never reads."""
    return rows._replace(
        sampler=rows.sampler if mode > Mode.GREEDY else None,
        edits=rows.edits if mode >= Mode.FULL else None,
    )


def _in_mode(rows: Rows, mode: Mode) -> Rows:
    """Without any setting that this mode leaves out, so that its code is not compiled."""
    rows = with_fields_of(mode, rows)
    if rows.sampler is not None and mode < Mode.SAMPLED:
        return rows._replace(sampler=rows.sampler._replace(top_p=None))
    return rows


def _copy_page(weights: Weights, caches: Caches, copy: PageCopy) -> tuple[Caches, None]:
    def on_each_device(pages: Pages) -> Pages:
        return pages.at[copy.destination].set(pages[copy.source], mode="drop")

    runtime = weights.target.runtime
    if not runtime.splits_cache:
        return jax.tree.map(on_each_device, caches), None
    target = context_parallel.copy_page(caches.target, *copy, runtime)
    return Caches(target, jax.tree.map(on_each_device, caches.drafter)), None


def _choose_next(
    weights: Weights, caches: Caches, inputs: tuple[Float[Array, "B 1 hidden"], Rows, Array | None]
) -> tuple[Caches, Choice]:
    hidden, rows, barred = inputs
    return caches, choose_tokens(weights.target, hidden, rows.lengths[:, None], rows, None, barred)


def _scatter(slots: Int32[Array, "B"], field: Array, values: Array) -> Array:
    return field.at[slots].set(values, mode="drop")

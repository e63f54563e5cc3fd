"""A round as four programs: draft, verify, choose and commit.

Only verify holds the target's layers, which take long to compile, and it depends on the round's
size alone. Sampling, penalties and masks are in choose, which is small. The host can read the
drafted trees and compute their grammars' masks while verify runs.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float32, Int32

from kdtree_jax.decode.round import (
    Outcome,
    RoundResult,
    Verified,
    choose_at_nodes,
    commit,
    draft_tree,
    verify,
)
from kdtree_jax.decode.setting_checks import MAX_TOP_LOGPROBS
from kdtree_jax.decode.state import Rows, Status
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.sampler import Choice
from kdtree_jax.runner.buckets import Mode, RoundSize
from kdtree_jax.runner.masks import Masks
from kdtree_jax.runner.report import Report, make_report
from kdtree_jax.runner.step import Limits, Needs, State, Step, host_array, scatter, with_settings
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.sharding import REPLICATED, device_zeros
from pallas_kernels import Tree

_CHANGED_BY_A_ROUND = "tokens", "lengths", "output_lengths", "status", "skips_draft"


class Seats(NamedTuple):
    """Where a round's rows are kept."""

    slots: Int32[Array, "B"]
    page_table: Int32[Array, "B P"]

    @classmethod
    def of(cls, limits: Limits, sequences: list[Sequence], rows: int) -> "Seats":
        slots = [sequence.slot for sequence in sequences] + [limits.slots] * (rows - len(sequences))
        return cls(host_array(slots), limits.page_table(sequences, rows))

    def gather[T](self, by_slot: T) -> T:
        return jax.tree.map(lambda field: field.take(self.slots, 0, mode="clip"), by_slot)

    def rows(self, state: State) -> Rows:
        rows = self.gather(state.slots)
        is_padding = self.slots >= len(state.slots.status)
        status = jnp.where(is_padding, jnp.int32(Status.IDLE), rows.status)
        return rows._replace(status=status, page_table=self.page_table)


@dataclass(frozen=True)
class RoundStep(Step):
    size: RoundSize

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        masks = Masks.allow_all(self.size.rows, self.size.tree.budget + 1, limits.vocab_size)
        return Seats.of(limits, [], self.size.rows), masks


@dataclass(frozen=True)
class DraftStep(RoundStep):
    """Reports each node's token and parent. Plain decoding skips this step."""

    needs = Needs.DRAFTER
    reads = "drafter_cache", "slots", "settings"
    writes = ("tree",)

    def prices(self, prices: list[list[float]] | None) -> Float32[Any, "B Q"]:
        """For every row of the batch. A price of 0 cuts nothing."""
        padded = np.zeros((self.size.rows, self.size.tree.budget + 1), np.float32)
        if prices is not None:
            padded[: len(prices)] = prices
        return padded

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        return Seats.of(limits, [], self.size.rows), self.prices(None)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[Seats, Float32[Array, "B Q"]]
    ) -> tuple[State, Int32[Array, "B 2 Q"]]:
        def draft(weights: Weights, caches: Caches, arrays: tuple[Rows, Array]) -> Tree:
            return draft_tree(self.size.tree, weights, caches, *arrays)

        seats, prices = inputs
        rows = with_settings(seats.rows(state), seats.gather(state.settings), Mode.SAMPLED)
        tree = weights.read_sharded(draft, state.caches, (rows, prices))
        return state._replace(tree=tree), jnp.stack([tree.node_token_ids, tree.parents], 1)


@dataclass(frozen=True)
class VerifyStep(RoundStep):
    needs = Needs.LAYERS
    reads = "target_cache", "slots"
    writes = "tree", "verified"

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        return (Seats.of(limits, [], self.size.rows),)

    def __call__(self, weights: Weights, state: State, inputs: tuple[Seats]) -> tuple[State, None]:
        shape = self.size.tree

        def run(weights: Weights, caches: Caches, arrays: tuple[Rows, Tree]) -> Any:
            rows, tree = arrays
            if not shape.budget:  # a root alone is not worth a dispatch of its own
                tree = draft_tree(shape, weights, caches, rows)
            return tree, verify(shape, weights, caches, rows, tree)

        [seats] = inputs
        arrays = seats.rows(state), state.tree
        specs = REPLICATED, _verified_specs(weights)
        tree, verified = weights.read_sharded(run, state.caches, arrays, out_specs=specs)
        return state._replace(tree=tree, verified=verified), None


@dataclass(frozen=True)
class ChooseStep(RoundStep):
    mode: Mode
    needs = Needs.HEAD
    reads = "slots", "settings", "tree", "verified"
    writes = ("choice",)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[Seats, Masks]
    ) -> tuple[State, None]:
        seats, masks = inputs
        rows = with_settings(seats.rows(state), seats.gather(state.settings), self.mode)
        choice = weights.read_sharded(
            lambda weights, _, arrays: choose_at_nodes(weights, *arrays),
            state.caches,
            (rows, state.tree, state.verified.hidden, masks.barred),
        )
        # Scores that this mode does not compute stay as they are: no row of it reads them.
        computed = {name: new for name, new in choice._asdict().items() if new is not None}
        return state._replace(choice=state.choice._replace(**computed)), None


@dataclass(frozen=True)
class CommitStep(RoundStep):
    with_trees: bool = False  # whether the host also gets the whole result, to show it
    needs = Needs.DRAFTER
    reads = "tree", "verified", "choice"
    writes = "target_cache", "drafter_cache", "slots"

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[Seats, Masks]
    ) -> tuple[State, tuple[Report, RoundResult | None]]:
        def run(weights: Weights, caches: Caches, arrays: Any) -> tuple[Caches, Outcome]:
            return commit(self.size.tree, weights, caches, *arrays)

        seats, masks = inputs
        arrays = seats.rows(state), state.tree, state.verified, state.choice, masks.reached
        specs = REPLICATED, REPLICATED, _verified_specs(weights), REPLICATED, REPLICATED
        caches, (rows, result) = weights.run_sharded(run, state.caches, arrays, in_specs=specs)
        changed = {
            name: scatter(getattr(state.slots, name), seats.slots, getattr(rows, name))
            for name in _CHANGED_BY_A_ROUND
        }
        state = state.with_caches(caches)._replace(slots=state.slots._replace(**changed))
        assert result.choice is not None
        report = make_report(rows.status, result.counts, result.choice, result.path, result.tree)
        return state, (report, result._replace(choice=None) if self.with_trees else None)


def allocate_handovers(weights: Weights, size: RoundSize) -> dict[str, Any]:
    """The parts of the state that one step of a round hands to the next.

    They are overwritten in place, since XLA records a CUDA graph again whenever an address changes.
    """

    def zeros(shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = REPLICATED) -> Array:
        return device_zeros(shape, dtype, NamedSharding(weights.mesh, spec))

    config = weights.target.config
    layout = weights.target.cache_layout()
    nodes = size.rows, size.tree.budget + 1
    indices = partial(zeros, nodes, jnp.int32)
    states = partial(zeros, (*nodes, config.hidden_size), weights.target.runtime.dtype)
    alternatives = *nodes, min(MAX_TOP_LOGPROBS, config.vocab_size)
    return {
        "tree": Tree(
            node_token_ids=indices(),
            node_depths=indices(),
            parents=indices(),
            next_token=indices(),
            next_sibling=indices(),
            visibility=zeros((*nodes, nodes[1]), bool),
            logw=zeros(nodes, jnp.float32),
            actual=zeros(nodes[:1], jnp.int32),
        ),
        "verified": Verified(
            hidden=states(),
            kv=zeros((layout.layers, *nodes, layout.width), layout.dtype, layout.entry_spec),
            taps=tuple(states() for _ in weights.tap_ids),
        ),
        "choice": Choice(
            tokens=indices(),
            valid=zeros(nodes, bool),
            logprobs=zeros(nodes, jnp.float32),
            top_logprobs=zeros(alternatives, jnp.float32),
            top_ids=zeros(alternatives, jnp.int32),
        ),
    }


def _verified_specs(weights: Weights) -> Verified:
    specs: Any = REPLICATED, weights.target.cache_layout().entry_spec, REPLICATED
    return Verified(*specs)

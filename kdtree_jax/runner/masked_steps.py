"""A round under grammars, as three programs. Each passes its results on in a workspace.

The host needs the tree to compute its masks. It does that while the verify pass runs, since only
the last program needs them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int32

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.round import RoundResult, accept_and_commit, draft_tree, live_rows, verify
from kdtree_jax.decode.state import Rows
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.runner.buckets import Mode
from kdtree_jax.runner.report import Reports
from kdtree_jax.runner.steps import (
    BatchRows,
    CopyStep,
    DecodeStep,
    DeviceState,
    PrefillStep,
    RewindStep,
    ScoreStep,
    StartStep,
    gather_rows,
    report_round,
    store_rows,
)
from kdtree_jax.sharding import REPLICATED
from pallas_kernels import Tree
from pallas_kernels.trees import PAD


class Workspace(NamedTuple):
    """Updated in place, so that CUDA graphs keep their addresses."""

    tree: Tree
    hidden: Float[Array, "B Q hidden"]
    kv: Float[Array, "layers*B Q width"]
    taps: tuple[Float[Array, "B Q hidden"], ...]

    @classmethod
    def allocate(cls, weights: Weights, size: int, shape: TreeShape) -> "Workspace":
        def zeros(shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = REPLICATED) -> Array:
            return jnp.zeros(shape, dtype, device=NamedSharding(weights.mesh, spec))

        def states() -> Array:
            return zeros((size, nodes, target.config.hidden_size), target.runtime.dtype)

        target = weights.target
        layout = target.cache_layout()
        nodes = shape.budget + 1
        tree = Tree._make(
            [
                *(zeros((size, nodes), jnp.int32) for _ in range(5)),
                zeros((size, nodes, nodes), bool),
                zeros((size, nodes), jnp.float32),
                zeros((size,), jnp.int32),
            ]
        )
        kv = zeros((layout.layers * size, nodes, layout.width), layout.dtype, layout.entry_spec)
        return cls(tree, states(), kv, tuple(states() for _ in weights.tap_ids))

    @classmethod
    def specs(cls, weights: Weights) -> "Workspace":
        whole: Any = REPLICATED
        entries: Any = weights.target.cache_layout().entry_spec
        return cls(tree=whole, hidden=whole, kv=entries, taps=whole)

    def update(self, **fields: Any) -> "Workspace":
        """jit drops an argument that is merely replaced, and would not reuse its buffer."""

        def overwrite(old: Array, new: Array) -> Array:
            return lax.dynamic_update_slice(old, new.astype(old.dtype), (0,) * old.ndim)

        old = {name: getattr(self, name) for name in fields}
        return self._replace(**jax.tree.map(overwrite, old, fields))


State = tuple[DeviceState, Workspace]


@dataclass(frozen=True)
class DraftStep:
    size: int
    shape: TreeShape

    def __call__(
        self, weights: Weights, both: State, batch: BatchRows
    ) -> tuple[State, Int32[Array, "B 2 Q"]]:
        """Reports each node's token and parent."""

        def draft(weights: Weights, caches: Caches, rows: Rows) -> tuple[Caches, Tree]:
            return caches, draft_tree(self.shape, weights, caches, live_rows(rows, self.shape))

        state, workspace = both
        caches, tree = weights.run_sharded(draft, state.caches, gather_rows(state, batch))
        report = jnp.stack([tree.node_token_ids, tree.parents], 1)
        return (state._replace(caches=caches), workspace.update(tree=tree)), report


@dataclass(frozen=True)
class VerifyStep:
    size: int
    shape: TreeShape

    def __call__(self, weights: Weights, both: State, batch: BatchRows) -> tuple[State, None]:
        def run(weights: Weights, caches: Caches, inputs: tuple[Rows, Tree]) -> tuple[Caches, Any]:
            rows, tree = inputs
            out = verify(weights, caches, live_rows(rows, self.shape), tree)
            return Caches((), ()), Workspace(tree, out.hidden, jnp.concatenate(out.kv), out.taps)

        state, workspace = both
        inputs = gather_rows(state, batch), workspace.tree
        _, new = weights.run_sharded(run, state.caches, inputs, out_specs=Workspace.specs(weights))
        return (state, workspace.update(hidden=new.hidden, kv=new.kv, taps=new.taps)), None


class Masks(NamedTuple):
    """What the grammars say of a batch's trees."""

    barred: Int32[Array, "B Q words"]  # a bit for each token that may not follow a node
    # The nodes that a path may take. A row without its root sits the round out.
    reached: Bool[Array, "B Q"]


@dataclass(frozen=True)
class CommitStep:
    size: int
    shape: TreeShape
    mode: Mode
    with_trees: bool

    def __call__(
        self, weights: Weights, both: State, inputs: tuple[BatchRows, Masks]
    ) -> tuple[State, tuple[Reports, RoundResult | None]]:
        state, workspace = both
        batch, masks = inputs
        rows = gather_rows(state, batch, self.mode)
        specs = REPLICATED, Workspace.specs(weights), REPLICATED
        caches, (rows, result) = weights.run_sharded(
            self._commit, state.caches, (rows, workspace, masks), in_specs=specs
        )
        report = report_round(rows, result, with_trees=self.with_trees)
        state = store_rows(state._replace(caches=caches), batch, rows)
        return (state, workspace), jax.tree.map(lambda array: array[None], report)

    def _commit(
        self, weights: Weights, caches: Caches, inputs: tuple[Rows, Workspace, Masks]
    ) -> tuple[Caches, tuple[Rows, RoundResult]]:
        rows, (drafted, hidden, kv, taps), masks = inputs
        tree = drafted._replace(
            node_token_ids=jnp.where(masks.reached, drafted.node_token_ids, PAD)
        )
        positions = rows.lengths[:, None] + tree.node_depths + 1
        choice = choose_tokens(weights.target, hidden, positions, rows, tree, masks.barred)
        running = live_rows(rows, self.shape).running & masks.reached[:, 0]
        per_node = choice, jnp.split(kv, len(caches.target)), taps
        caches, (rows, result, _) = accept_and_commit(
            self.shape, weights, caches, rows, running, tree, per_node
        )
        return caches, (rows, result._replace(tree=drafted))


MaskedStep = DraftStep | VerifyStep | CommitStep
Step = PrefillStep | ScoreStep | CopyStep | StartStep | DecodeStep | RewindStep | MaskedStep

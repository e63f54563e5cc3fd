"""The compiled program of each step. It updates its state in place, and does not wait."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled
from jaxtyping import Array, Int32

from kdtree_jax.decode.weights import Weights
from kdtree_jax.layers.parameter import name_of
from kdtree_jax.runner.compiler import GpuOptions, start_compiling
from kdtree_jax.runner.masked_steps import DraftStep, MaskedStep, Step, VerifyStep
from kdtree_jax.runner.packing import Packing, pack
from kdtree_jax.runner.steps import DecodeStep, PrefillStep

# Such a round's kernels leave most of a GPU idle, and their buffers are small.
_FEW_NODES = range(2, 65)


class Programs:
    def __init__(self, weights: Weights, *, capture_collectives: bool) -> None:
        self.compiled: dict[Step, Compiled] = {}
        self._on_gpu = weights.on_gpu
        self._capture_collectives = capture_collectives
        self._replicated = NamedSharding(weights.mesh, PartitionSpec())
        self.set_weights(weights)
        self._last_sent: tuple[np.ndarray, Array] | None = None

    def set_weights(self, weights: Weights) -> None:
        # Flattening NNX modules on every call would take longer than a small model's round.
        # Rows carry the stop ids, so models that differ only in those share their programs.
        leaves, self._structure = jax.tree.flatten_with_path(replace(weights, stop_token_ids=()))
        self._arrays = [array for _, array in leaves]
        self._outside_layers = [None if _is_in_a_layer(path) else array for path, array in leaves]

    def start(self, step: Step, state: Any, inputs: Any) -> Future[Compiled]:
        """Starts compiling for a state and inputs like these. The result belongs in `compiled`."""
        state_shapes = self._shapes(state)
        state_shardings = jax.tree.map(lambda shape: shape.sharding, state_shapes)
        return start_compiling(
            _run,
            (self._structure, step, Packing.of(inputs)),
            (self._shapes(self._arrays_for(step)), state_shapes, self._shapes(pack(inputs))),
            donated=(1,),
            out_shardings=(state_shardings, self._replicated),
            gpu=self._gpu_options(step) if self._on_gpu else None,
        )

    def run(self, step: Step, state: Any, inputs: Any) -> tuple[Any, Any]:
        packed: Any = pack(inputs)
        if isinstance(step, DecodeStep | DraftStep | VerifyStep):
            packed = self._on_device(packed)
        return self.compiled[step](self._arrays_for(step), state, packed)

    def _gpu_options(self, step: Step) -> GpuOptions:
        """A sharded round is many short graphs, and those are slower if they are concurrent."""
        concurrent = self._replicated.mesh.size == 1 and _nodes(step) in _FEW_NODES
        return GpuOptions(self._capture_collectives, concurrent)

    def _arrays_for(self, step: Step) -> list[Any]:
        """Even an unused array adds to a dispatch, and Kimi's layers have over a thousand."""
        runs_layers = isinstance(step, PrefillStep | DecodeStep | VerifyStep)
        return self._arrays if runs_layers else self._outside_layers

    def _on_device(self, packed: Int32[np.ndarray, "N"]) -> Int32[Array, "N"]:
        """A batch keeps its slots and pages for many steps, which then need no transfer."""
        if self._last_sent is None or not np.array_equal(packed, self._last_sent[0]):
            sent = jax.make_array_from_callback(packed.shape, self._replicated, lambda _: packed)
            self._last_sent = packed, sent
        return self._last_sent[1]

    def _shapes(self, arrays: Any) -> Any:
        """What is not placed on the devices yet goes whole to each."""

        def shape(array: Any) -> jax.ShapeDtypeStruct:
            sharding = array.sharding if getattr(array, "committed", False) else self._replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(shape, arrays)


def _is_in_a_layer(path: jax.tree_util.KeyPath) -> bool:
    return name_of(path[:2]) == "target.layers"


def _nodes(step: Step) -> int:
    if isinstance(step, DecodeStep):
        return step.batch.size * (step.shape.budget + 1)
    return step.size * (step.shape.budget + 1) if isinstance(step, MaskedStep) else 0


def _run(
    structure: Any,
    step: Callable[..., tuple[Any, Any]],
    packing: Packing,
    arrays: list[Array | None],
    state: Any,
    packed: Int32[Array, "N"],
) -> tuple[Any, Any]:
    return step(jax.tree.unflatten(structure, arrays), state, packing.unpack(packed))

"""The compiled program of each step, and the arrays that it is called with."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.stages import Compiled
from jaxtyping import Array, Int32

from kdtree_jax.decode.weights import Weights
from kdtree_jax.runner.buckets import Buckets
from kdtree_jax.runner.compiler import GpuOptions, Program, compile_all
from kdtree_jax.runner.packing import Packing, pack
from kdtree_jax.runner.round_steps import RoundStep
from kdtree_jax.runner.step import Limits, Needs, State, Step
from kdtree_jax.sharding import REPLICATED

# Such a round's kernels leave most of a GPU idle, and their buffers are small.
_FEW_NODES = range(2, 65)


class Programs:
    def __init__(self, weights: Weights, buckets: Buckets, *, capture_collectives: bool) -> None:
        self.compiled: dict[Step, Compiled] = {}
        self._on_gpu = weights.on_gpu
        self._fast_all_reduce = buckets.fast_all_reduce
        self._capture_collectives = capture_collectives
        self._mesh = weights.mesh
        self._replicated = NamedSharding(weights.mesh, REPLICATED)
        self._last_sent: dict[type, tuple[np.ndarray, Array]] = {}
        self.set_weights(weights)

    def set_weights(self, weights: Weights) -> None:
        # Rows carry the stop ids, so models that differ only in those share their programs.
        text = replace(weights, target=weights.target.without_vision(), stop_token_ids=())
        seeing: Any = copy.copy(weights.target)
        seeing.layers = nnx.List()
        head = seeing.without_vision()
        views = {
            Needs.LAYERS: text,
            Needs.DRAFTER: replace(text, target=head),
            Needs.HEAD: replace(text, target=head, drafter=None),
            Needs.VISION: replace(text, target=seeing, drafter=None),
        }
        # Flattening NNX modules on every call would take longer than a small model's round.
        self._weights = {needs: jax.tree.flatten(view) for needs, view in views.items()}

    def compile(
        self,
        steps: list[Step],
        state_for: Callable[[Step], State],
        limits: Limits,
        advance: Callable[[], None],
    ) -> None:
        """`advance` is called twice for each step."""
        programs = (self._describe(s, state_for(s), s.idle_inputs(limits)) for s in steps)
        self.compiled.update(zip(steps, compile_all(programs, advance), strict=True))

    def run(self, step: Step, state: State, inputs: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
        """Returns the parts of the state that it wrote, and its report."""
        packed = [each if isinstance(each, jax.Array) else pack(each) for each in inputs]
        return self.compiled[step](self._weights[step.needs][0], *_parts(step, state), packed)

    def send(self, inputs: Any) -> Int32[Array, "N"]:
        """Puts an input on the devices, for several steps to take.

        A batch keeps its pages, and often its masks, for many rounds, which then need no transfer.
        """
        packed = pack(inputs)
        last = self._last_sent.get(type(inputs))
        if last is None or not np.array_equal(packed, last[0]):
            sent = jax.make_array_from_callback(packed.shape, self._replicated, lambda _: packed)
            last = self._last_sent[type(inputs)] = packed, sent
        return last[1]

    def _describe(self, step: Step, state: State, inputs: tuple[Any, ...]) -> Program:
        weights, structure = self._weights[step.needs]
        arguments = self._shapes((weights, *_parts(step, state), list(map(pack, inputs))))
        leaves, argument_tree = jax.tree.flatten(arguments)
        written, written_tree = jax.tree.flatten(arguments[2])
        return Program(
            function=_run,
            static=(structure, step, tuple(map(Packing.of, inputs))),
            arguments=(argument_tree, tuple(leaves)),
            state_shardings=(written_tree, tuple(each.sharding for each in written)),
            report_spec=step.report_spec,
            mesh=self._mesh,
            gpu=self._gpu_options(step) if self._on_gpu else None,
        )

    def _gpu_options(self, step: Step) -> GpuOptions:
        size = step.size if isinstance(step, RoundStep) else None
        is_small = size is not None and size.nodes in _FEW_NODES
        return GpuOptions(
            capture_collectives=self._capture_collectives,
            fast_all_reduce=size in self._fast_all_reduce,
            # A sharded round is many short graphs, and those are slower if they are concurrent.
            concurrent=is_small and self._mesh.size == 1,
        )

    def _shapes(self, arrays: Any) -> Any:
        """What is not placed on the devices yet goes whole to each."""

        def shape(array: Any) -> jax.ShapeDtypeStruct:
            sharding = array.sharding if getattr(array, "committed", False) else self._replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(shape, arrays)


def _parts(step: Step, state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that the step only reads, and those that it writes."""
    read = {name: getattr(state, name) for name in step.reads}
    return read, {name: getattr(state, name) for name in step.writes}


def _run(
    structure: Any,
    step: Step,
    packings: tuple[Packing, ...],
    weights: list[Array],
    read: dict[str, Any],
    written: dict[str, Any],
    packed: list[Int32[Array, "_"]],
) -> tuple[dict[str, Any], Any]:
    inputs = tuple(map(Packing.unpack, packings, packed))
    state, report = step(jax.tree.unflatten(structure, weights), State(**read, **written), inputs)
    return _parts(step, state)[1], report

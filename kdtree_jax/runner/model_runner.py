"""Owns the device's arrays and the compiled programs, and turns plans into dispatches."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float32
from tqdm import tqdm

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.layers.parameter import named_parameters, with_values
from kdtree_jax.runner.buckets import Batch, Buckets, Mode
from kdtree_jax.runner.masked_steps import (
    CommitStep,
    DraftStep,
    MaskedStep,
    Masks,
    Step,
    VerifyStep,
    Workspace,
)
from kdtree_jax.runner.programs import Programs
from kdtree_jax.runner.report import Reports
from kdtree_jax.runner.step_inputs import StepInputs
from kdtree_jax.runner.step_state import needed_by, updated
from kdtree_jax.runner.steps import (
    BatchRows,
    CopyStep,
    DecodeStep,
    DeviceState,
    PrefillStep,
    RewindStep,
    ScoreStep,
    StartStep,
)
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.matcher import Mask
from pallas_kernels.attention.geometry import PAGE_SIZE

_MASKED_START = StartStep(Mode.FULL, masked=True)  # one program serves every mode


class ModelRunner:
    def __init__(
        self,
        weights: Weights,
        buckets: Buckets,
        *,
        pages: int,
        max_model_len: int,
        with_trees: bool = False,
        grammars: GrammarCompiler | None = None,
        capture_collectives: bool = False,
    ) -> None:
        self.grammars = grammars
        self.weights = weights
        self.buckets = buckets
        self.pages = pages
        self.inputs = StepInputs(
            slots=buckets.max_num_seqs,
            max_model_len=max_model_len,
            vocab_size=weights.target.config.vocab_size,
            stop_token_ids=weights.stop_token_ids,
        )
        self.state = self._allocate()
        self.programs = Programs(weights, capture_collectives=capture_collectives)
        self._workspaces: dict[int, Workspace] = {}  # of masked rounds, by batch size
        self.ready: set[Batch] = set()
        self.compile_seconds = self.last_compile_seconds = 0.0
        self.can_score = self.compiling = False
        # Called between programs. It may raise, so that closing need not wait for them all.
        self.on_progress: Callable[[], None] = lambda: None
        self._with_trees = with_trees

    def prepare(
        self, batches: Iterable[Batch], *, scoring: bool = False, progress: bool = False
    ) -> None:
        """Compiles all that these batches can need, all prefill, and perhaps prompt scoring."""
        batches = list(batches)
        steps: list[Step] = [*map(PrefillStep, self.buckets.prefill_tiles), CopyStep()]
        if scoring:
            steps += map(ScoreStep, self.buckets.prefill_tiles)
        for batch in batches:
            steps.append(StartStep(batch.mode))
            if self.buckets.holds_masks(batch):
                steps += [self.decode_step(batch, self.buckets.masked_shape), RewindStep()]
            if batch.masked:
                steps += [_MASKED_START, *self._masked_steps(batch)]
            else:
                steps += [self.decode_step(batch, s) for s in self.buckets.shapes_for(batch.size)]
        self.compile(steps, progress=progress)
        self.ready.update(batches)
        self.can_score |= scoring

    def compile(self, steps: Iterable[Step], *, progress: bool = False) -> None:
        """Compiles side by side. With `progress`, it shows a bar."""
        missing = [step for step in dict.fromkeys(steps) if step not in self.programs.compiled]
        started = time.perf_counter()
        self.compiling = True
        try:
            with tqdm(total=2 * len(missing), desc="Compiling", disable=not progress) as bar:
                futures = {}
                for step in missing:
                    self.on_progress()
                    inputs = self.inputs.idle(step)
                    futures[step] = self.programs.start(step, self._state_for(step), inputs)
                    bar.update()
                for step, future in futures.items():
                    self.on_progress()
                    self.programs.compiled[step] = future.result()
                    bar.update()
            if self.weights.on_gpu:
                self.rehearse()
        finally:
            self.compiling = False
            self.last_compile_seconds = time.perf_counter() - started
            self.compile_seconds += self.last_compile_seconds

    def rehearse(self) -> None:
        """Runs every program on idle inputs. On a GPU a first run builds CUDA graphs, which is
        slow, and loading any program drops the graphs of all the others."""
        for step in self.programs.compiled:
            self.run(step, self.inputs.idle(step))
        jax.block_until_ready(self.state)

    def prefill(self, tiles: list[Tile]) -> jax.Array:
        """Returns an array that is ready when the pass has run."""
        step = PrefillStep(self.buckets.tiles_for(len(tiles)))
        return self.run(step, self.inputs.tiles(tiles, step.tiles))

    def score(self, tiles: list[Tile]) -> jax.Array:
        """Of the pass that was just sent."""
        step = ScoreStep(self.buckets.tiles_for(len(tiles)))
        scores = self.run(step, self.inputs.next_ids(tiles, step.tiles))
        scores.copy_to_host_async()
        return scores

    def start(self, start: Start, tile: Tile, mode: Mode) -> Reports:
        if tile.sequence is not start.sequence:
            pages = tile.sequence.pages[tile.page], start.sequence.pages[tile.page]
            self.run(CopyStep(), self.inputs.page_copy(*pages))
        step = StartStep(mode) if start.sequence.matcher is None else _MASKED_START
        reports = self.run(step, self.inputs.new_row(start))
        reports.copy_to_host_async()
        return reports

    def decode(
        self,
        sequences: list[Sequence],
        step: DecodeStep,
        prices: Float32[Any, "rows Q"] | None = None,
    ) -> tuple[Reports, RoundResult | None]:
        return self._run_rounds(step, self.inputs.priced_rows(sequences, step, prices))

    def decode_holding(
        self, sequences: list[Sequence], step: DecodeStep, held: dict[int, Mask]
    ) -> tuple[Reports, RoundResult | None]:
        return self._run_rounds(step, self.inputs.holding_rows(sequences, step.batch.size, held))

    def rewind(self, sequence: Sequence) -> None:
        self.run(RewindStep(), self.inputs.rewind(sequence))

    def draft_and_verify(self, rows: BatchRows, batch: Batch) -> jax.Array:
        """Returns the trees, which are ready long before the verify pass is done."""
        draft, verify, _ = self._masked_steps(batch)
        trees = self.run(draft, rows)
        trees.copy_to_host_async()
        self.run(verify, rows)
        return trees

    def commit(
        self, rows: BatchRows, batch: Batch, masks: Masks
    ) -> tuple[Reports, RoundResult | None]:
        """Ends the round that `draft_and_verify` began."""
        return self._run_rounds(self._masked_steps(batch)[-1], (rows, masks))

    def decode_step(self, batch: Batch, shape: TreeShape) -> DecodeStep:
        rounds = self.buckets.rounds.at(shape.budget)
        cuts = bool(shape.budget and self.buckets.expert_share and not batch.masked)
        return DecodeStep(batch, shape, rounds, self._with_trees, cuts)

    def run(self, step: Step, inputs: Any) -> Any:
        state, report = self.programs.run(step, self._state_for(step), inputs)
        if isinstance(step, MaskedStep):
            state, self._workspaces[step.size] = state
        self.state = updated(self.state, state)
        return report

    @contextmanager
    def editing_weights(self) -> Iterator[dict[str, dict[str, jax.Array]]]:
        """Yields the target's and the drafter's arrays by name, to be replaced by like ones.

        Nothing else holds them meanwhile, so each is freed as soon as it is replaced.
        """
        arrays = {
            model: {name: w[...] for name, w in named_parameters(vars(self.weights)[model]).items()}
            for model in ("target", "drafter")
        }
        self._set_weights(jax.eval_shape(lambda weights: weights, self.weights))
        try:
            yield arrays
        finally:
            models = {name: with_values(vars(self.weights)[name], arrays[name]) for name in arrays}
            self._set_weights(replace(self.weights, **models))

    def _set_weights(self, weights: Weights) -> None:
        self.weights = weights
        self.programs.set_weights(weights)

    def reset(self) -> None:
        """After a failed step, which may have taken the donated arrays with it."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # two caches would not fit
        self._workspaces.clear()
        self.state = self._allocate()

    def release(self) -> None:
        """Lets go of the device's memory, though others may still hold the runner.

        It waits for steps in flight: a report that arrives while Python exits aborts the process.
        """
        with suppress(jax.errors.JaxRuntimeError):  # no request is left for a failed step to cost
            jax.block_until_ready(self.state)
        del self.state, self.weights, self.programs, self._workspaces

    def _run_rounds(self, step: Step, inputs: Any) -> tuple[Reports, RoundResult | None]:
        reports, trees = self.run(step, inputs)
        reports.copy_to_host_async()
        return reports, trees

    def _masked_steps(self, batch: Batch) -> tuple[DraftStep, VerifyStep, CommitStep]:
        shape = self.buckets.masked_shape
        commit = CommitStep(batch.size, shape, batch.mode, self._with_trees)
        return DraftStep(batch.size, shape), VerifyStep(batch.size, shape), commit

    def _state_for(self, step: Step) -> Any:
        state = needed_by(step, self.state)
        if not isinstance(step, MaskedStep):
            return state
        if step.size not in self._workspaces:
            self._workspaces[step.size] = Workspace.allocate(self.weights, step.size, step.shape)
        return state, self._workspaces[step.size]

    def _allocate(self) -> DeviceState:
        target = self.weights.target
        mesh = self.weights.mesh

        def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return jnp.zeros(shape, dtype, device=NamedSharding(mesh, PartitionSpec()))

        row = self.inputs.idle(StartStep(Mode.GREEDY)).row
        slots = jax.tree.map(lambda a: zeros((self.inputs.slots, *a.shape[1:]), a.dtype), row)
        hidden_shape = self.buckets.prefill_tiles[-1], PAGE_SIZE, target.config.hidden_size
        hidden = zeros(hidden_shape, target.runtime.dtype)
        return DeviceState(self.weights.allocate_caches(self.pages), slots, hidden)

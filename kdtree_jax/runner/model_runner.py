"""Owns the device's arrays, and turns the scheduler's plans into steps."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int32
from tqdm import tqdm

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.decode.weights import Weights
from kdtree_jax.images.sizing import Patches
from kdtree_jax.layers.parameter import named_parameters, with_values
from kdtree_jax.loading.offload_plan import OffloadPlan
from kdtree_jax.runner.block_steps import LoadStep, SaveStep, empty_block
from kdtree_jax.runner.buckets import Batch, Buckets, Mode, RoundSize
from kdtree_jax.runner.image_steps import EncodeStep
from kdtree_jax.runner.masks import Masks
from kdtree_jax.runner.programs import Programs
from kdtree_jax.runner.prompt_steps import (
    CopyStep,
    MixedStep,
    NewRow,
    PrefillStep,
    ScoreStep,
    StartStep,
)
from kdtree_jax.runner.report import Report
from kdtree_jax.runner.round_steps import (
    ChooseStep,
    CommitStep,
    DraftStep,
    RoundStep,
    Seats,
    VerifyStep,
    allocate_handovers,
)
from kdtree_jax.runner.step import Limits, Needs, State, Step
from kdtree_jax.scheduler.image_rows import ImageRows
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.sharding import REPLICATED, device_zeros
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from pallas_kernels.attention.geometry import PAGE_SIZE


class OpenRound(NamedTuple):
    """A round whose verify pass has been sent."""

    size: RoundSize
    seats: Array  # on the device
    trees: Int32[Array, "B 2 Q"] | None  # each node's token and parent; None without drafts


class ModelRunner:
    """No method waits for the device, except those that compile."""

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
        offloading: OffloadPlan | None = None,
    ) -> None:
        self.offloading = offloading
        self.grammars = grammars
        self.weights = weights
        self.buckets = buckets
        self.pages = pages
        vocab_size = weights.target.config.vocab_size
        self.limits = Limits(
            buckets.max_num_seqs,
            max_model_len,
            vocab_size,
            weights.stop_token_ids,
            takes_images=bool(buckets.image_rows),
        )
        self.image_rows = ImageRows(buckets.image_rows)  # what the state's `image_table` holds
        self.programs = Programs(weights, buckets, capture_collectives=capture_collectives)
        self.ready: set[Batch] = set()
        self.can_score = self.can_encode = self.compiling = False
        self.compile_seconds = self.last_compile_seconds = 0.0
        # Called between programs. It may raise, so that closing need not wait for them all.
        self.on_progress: Callable[[], None] = lambda: None
        # Called before new programs first run, since a collective times out if a host is late.
        self.wait_for_hosts: Callable[[], None] = lambda: None
        self.state = self._allocate()
        self._handovers: dict[RoundSize, dict[str, Any]] = {}
        self._no_masks: dict[RoundSize, Array] = {}
        self._with_trees = with_trees

    def prepare(
        self,
        batches: Iterable[Batch],
        *,
        scoring: bool = False,
        images: bool = False,
        progress: bool = False,
    ) -> None:
        """Compiles all that these batches can need, all prefill, and what else is asked for."""
        batches = list(batches)
        steps: list[Step] = [*map(self.prefill_step, self.buckets.prefill_tiles), CopyStep()]
        if self.offloading is not None:
            steps += [step(self.offloading.block_pages) for step in (SaveStep, LoadStep)]
        if scoring:
            steps += map(ScoreStep, self.buckets.prefill_tiles)
        if images:
            steps += self.encode_steps()
        for batch in batches:
            steps.append(StartStep(batch.mode))
            for size in self.buckets.round_sizes_for(batch.size):
                steps += self.round_steps(size, batch.mode)
            if (riders := self.buckets.riders) is not None:
                steps += DraftStep(riders), ChooseStep(riders, batch.mode)
                steps.append(self._commit_step(riders))
        self.compile(steps, progress=progress)
        self.ready.update(batches)
        self.can_score |= scoring
        self.can_encode |= images

    def is_prepared(self, batch: Batch, *, scoring: bool, images: bool) -> bool:
        lacks = (scoring and not self.can_score) or (images and not self.can_encode)
        return batch in self.ready and not lacks

    def prefill_step(self, live_tiles: int) -> PrefillStep:
        tiles = self.buckets.tiles_for(live_tiles)
        if self.buckets.riders is None or tiles not in self.buckets.mixed_tiles:
            return PrefillStep(tiles)
        return MixedStep(tiles, self.buckets.riders)

    def encode_steps(self) -> list[EncodeStep]:
        """By rising size."""
        if (vision := self.weights.target.config.vision) is None:
            return []
        return [EncodeStep(tokens, vision.token_bytes) for tokens in self.buckets.image_tokens]

    def round_steps(self, size: RoundSize, mode: Mode) -> list[Step]:
        steps: list[Step] = [DraftStep(size)] if size.tree.budget else []
        return [*steps, VerifyStep(size), ChooseStep(size, mode), self._commit_step(size)]

    def compile(self, steps: Iterable[Step], *, progress: bool = False) -> None:
        missing = [step for step in dict.fromkeys(steps) if step not in self.programs.compiled]
        # The slow ones start first, so that they compile while the others are lowered.
        missing.sort(key=lambda step: step.needs != Needs.LAYERS)
        started = time.perf_counter()
        self.compiling = True
        try:
            with tqdm(total=2 * len(missing), desc="Compiling", disable=not progress) as bar:

                def advance() -> None:
                    self.on_progress()
                    bar.update()

                self.programs.compile(missing, self._state_for, self.limits, advance)
            self.wait_for_hosts()
            if self.weights.on_gpu:
                self.rehearse()
        finally:
            self.compiling = False
            self.last_compile_seconds = time.perf_counter() - started
            self.compile_seconds += self.last_compile_seconds

    def rehearse(self) -> None:
        """Runs every program on idle inputs. On a GPU the first two runs build CUDA graphs, which
        is slow, and loading any program drops the graphs of all the others."""
        for step in self.programs.compiled:
            inputs = list(map(self.programs.send, step.idle_inputs(self.limits)))
            for _ in range(2 if self.weights.on_gpu else 1):
                self.run(step, *inputs)
        jax.block_until_ready((self.state, self._handovers))

    def encode(self, patches: Patches, grid: tuple[int, int], rows: Int32[np.ndarray, "_"]) -> None:
        """Writes an image's embeddings to these rows of the table."""
        step = next(step for step in self.encode_steps() if step.tokens >= len(patches))
        self.run(step, step.inputs(patches, grid, rows))

    def prefill(
        self,
        tiles: list[Tile],
        image_rows: Int32[np.ndarray, "tiles 64"] | None = None,
        riders: Collection[Sequence] = (),
    ) -> Array:
        """Also verifies the `riders`' trees. Returns an array that is ready once it has run."""
        step = self.prefill_step(len(tiles) + self.buckets.rider_tiles(len(riders)))
        inputs: list[Any] = [step.inputs(self.limits, tiles, image_rows)]
        if isinstance(step, MixedStep):
            inputs.append(self.programs.send(Seats.of(self.limits, list(riders), step.size.rows)))
        return self.run(step, *inputs)

    def score(self, tiles: list[Tile]) -> Int32[Array, "tiles 64 1+2*K"]:
        """Of the pass that was just sent."""
        step = ScoreStep(self.buckets.tiles_for(len(tiles)))
        return _fetching(self.run(step, step.inputs(tiles)))

    def start(self, start: Start, tile: Tile, mode: Mode, masks: Masks | None = None) -> Report:
        if tile.sequence is not start.sequence:
            pages = tile.sequence.pages[tile.page], start.sequence.pages[tile.page]
            self.run(CopyStep(), CopyStep().inputs(*pages))
        masks = masks or Masks.allow_all(1, 1, self.limits.vocab_size)
        return _fetching(self.run(StartStep(mode), NewRow.of(self.limits, start), masks))

    def open_round(
        self,
        sequences: list[Sequence],
        size: RoundSize,
        prices: list[list[float]] | None = None,
        *,
        riding: bool = False,
    ) -> OpenRound:
        """Sends draft and verify. The trees are ready long before verify has run.

        If the round is `riding`, the next prefill pass must verify it.
        """
        seats = self.programs.send(Seats.of(self.limits, sequences, size.rows))
        trees = None
        if size.tree.budget or riding:
            draft = DraftStep(size)
            trees = self.run(draft, seats, self.programs.send(draft.prices(prices)))
            if any(sequence.matcher for sequence in sequences):
                trees.copy_to_host_async()
        if not riding:
            self.run(VerifyStep(size), seats)
        return OpenRound(size, seats, trees)

    def close_round(
        self, opened: OpenRound, mode: Mode, masks: Masks | None = None
    ) -> tuple[Report, RoundResult | None]:
        """Sends choose and commit."""
        size, seats, _ = opened
        sent_masks = self._no_masks[size] if masks is None else self.programs.send(masks)
        self.run(ChooseStep(size, mode), seats, sent_masks)
        report, result = self.run(self._commit_step(size), seats, sent_masks)
        return _fetching(report), result

    def run(self, step: Step, *inputs: Any) -> Any:
        """Each input is a pytree of numpy arrays, or what `programs.send` made of one."""
        written, report = self.programs.run(step, self._state_for(step), inputs)
        if isinstance(step, RoundStep | MixedStep):
            handovers = self._handovers[step.size]
            handovers.update({name: written.pop(name) for name in handovers if name in written})
        self.state = self.state._replace(**written)
        return report

    @contextmanager
    def editing_weights(self) -> Iterator[dict[str, dict[str, Array]]]:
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

    def reset(self) -> None:
        """After a failed step, which may have taken the donated arrays with it."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # two caches would not fit
        self._handovers.clear()
        self.image_rows.clear()
        self.state = self._allocate()

    def release(self) -> None:
        """Lets go of the device's memory, though others may still hold the runner.

        It waits for steps in flight: a report that arrives while Python exits aborts the process.
        """
        with suppress(jax.errors.JaxRuntimeError):  # no request is left for a failed step to cost
            jax.block_until_ready(self.state)
        del self.state, self.weights, self.programs, self._handovers, self._no_masks

    def _set_weights(self, weights: Weights) -> None:
        self.weights = weights
        self.programs.set_weights(weights)

    def _commit_step(self, size: RoundSize) -> CommitStep:
        return CommitStep(size, self._with_trees)

    def _state_for(self, step: Step) -> State:
        if not isinstance(step, RoundStep | MixedStep):
            return self.state
        size = step.size
        if size not in self._handovers:
            self._handovers[size] = allocate_handovers(self.weights, size)
            no_masks = Masks.allow_all(size.rows, size.tree.budget + 1, self.limits.vocab_size)
            self._no_masks[size] = self.programs.send(no_masks)
        return self.state._replace(**self._handovers[size])

    def _allocate(self) -> State:
        target = self.weights.target
        replicated = NamedSharding(self.weights.mesh, REPLICATED)

        def for_each_slot(row: Array) -> Array:
            return device_zeros((self.limits.slots, *row.shape[1:]), row.dtype, replicated)

        new = NewRow.idle(self.limits)
        slots, settings = jax.tree.map(for_each_slot, (new.row, new.settings))
        pass_shape = self.buckets.prefill_tiles[-1], PAGE_SIZE, target.config.hidden_size
        prefilled = device_zeros(pass_shape, target.runtime.dtype, replicated)
        state = State(*self.weights.allocate_caches(self.pages), slots, settings, prefilled)
        if self.offloading is not None:
            block = empty_block(self.weights, state, self.offloading.block_pages)
            state = state._replace(block=block)
        if not self.limits.takes_images:
            return state
        table_shape = self.buckets.image_rows, target.config.hidden_size
        table = device_zeros(table_shape, target.runtime.dtype, replicated)
        return state._replace(image_table=table)


def _fetching(array: Array) -> Array:
    array.copy_to_host_async()
    return array

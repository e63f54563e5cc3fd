"""Lays a step's plan out as arrays, on the host. With no sequences, a step's inputs are idle."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Int32

from kdtree_jax.decode.packed_prefill import Tiles
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.setting_checks import MAX_BIASES
from kdtree_jax.decode.state import Rows, Status, edits_of, sampler_of
from kdtree_jax.engine.grammars import no_masks, start_mask
from kdtree_jax.layers.cache import NO_PAGE, pages_for
from kdtree_jax.runner.buckets import Batch
from kdtree_jax.runner.masked_steps import CommitStep, DraftStep, Step, VerifyStep
from kdtree_jax.runner.steps import (
    BatchRows,
    CopyStep,
    DecodeStep,
    NewRow,
    PageCopy,
    PrefillStep,
    Rewind,
    RewindStep,
    ScoreStep,
    StartStep,
)
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.matcher import Mask
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.trees import PAD

_NOBODY = Sequence.of(0, 0, [0], SamplingParams(), context=2)


@dataclass(frozen=True)
class StepInputs:
    slots: int
    max_model_len: int
    vocab_size: int
    stop_token_ids: tuple[int, ...]  # the model's own

    def idle(self, step: Step) -> Any:
        match step:
            case PrefillStep():
                return self.tiles([], step.tiles)
            case ScoreStep():
                return self.next_ids([], step.tiles)
            case CopyStep():
                return self.page_copy(0, NO_PAGE)
            case StartStep(masked=True):
                new = self.new_row(Start(_NOBODY, tile=0))
                return new._replace(barred=no_masks(1, 1, self.vocab_size).barred)
            case StartStep():
                return self.new_row(Start(_NOBODY, tile=0))
            case RewindStep():
                return self.rewind(_NOBODY)
            case DecodeStep(batch=Batch(masked=True)):
                return self.holding_rows([], step.batch.size, {})
            case DecodeStep():
                return self.priced_rows([], step, None)
            case DraftStep() | VerifyStep():
                return self.batch_rows([], step.size)
            case CommitStep():
                masks = no_masks(step.size, step.shape.budget + 1, self.vocab_size)
                return self.batch_rows([], step.size), masks

    def tiles(self, tiles: list[Tile], size: int) -> Tiles:
        token_ids: Any = np.full((size, PAGE_SIZE), PAD, np.int32)
        starts: Any = np.zeros(size, np.int32)
        for index, (sequence, page) in enumerate(tiles):
            tokens = sequence.page_tokens(page)
            token_ids[index, : len(tokens)] = tokens
            starts[index] = page * PAGE_SIZE
        return Tiles(token_ids, starts, self._page_table([tile.sequence for tile in tiles], size))

    def next_ids(self, tiles: list[Tile], size: int) -> Int32[Any, "size 64"]:
        token_ids = np.zeros((size, PAGE_SIZE), np.int32)
        for index, (sequence, page) in enumerate(tiles):
            tokens = sequence.tokens_to_score(page)
            token_ids[index, : len(tokens)] = tokens
        return token_ids

    def page_copy(self, source: int, destination: int) -> PageCopy:
        return PageCopy(_array(source), _array(destination))

    def batch_rows(self, sequences: list[Sequence], size: int) -> BatchRows:
        slots = [sequence.slot for sequence in sequences] + [self.slots] * (size - len(sequences))
        return BatchRows(_array(slots), self._page_table(sequences, size))

    def priced_rows(
        self, sequences: list[Sequence], step: DecodeStep, prices: Float32[Any, "rows Q"] | None
    ) -> BatchRows:
        """A price of 0 cuts nothing."""
        rows = self.batch_rows(sequences, step.batch.size)
        if not step.cuts:
            return rows
        padded: Any = np.zeros((step.batch.size, step.shape.budget + 1), np.float32)
        padded[: len(sequences)] = 0 if prices is None else prices
        return rows._replace(prices=padded)

    def holding_rows(
        self, sequences: list[Sequence], size: int, held: dict[int, Mask]
    ) -> BatchRows:
        barred: Any = no_masks(size, 1, self.vocab_size).barred
        for row, allowed in held.items():
            barred[row, 0] = ~allowed.view(np.int32)
        return self.batch_rows(sequences, size)._replace(barred=barred)

    def rewind(self, sequence: Sequence) -> Rewind:
        """To the tokens that the host has."""
        return Rewind(self._slot_of(sequence), _array([sequence.output_length]))

    def new_row(self, start: Start) -> NewRow:
        sequence = start.sequence
        tokens: Any = np.zeros((1, self.max_model_len), np.int32)
        tokens[0, : len(sequence.token_ids)] = sequence.token_ids
        edits = edits_of(sequence.params, self.stop_token_ids, MAX_BIASES, np)
        barred = None
        if sequence.matcher is not None:
            barred = start_mask(sequence, self.vocab_size)
            edits = edits._replace(min_tokens=_array(0))  # its masks see to that
        row = Rows(
            tokens=tokens,
            lengths=_array([len(sequence.token_ids)]),
            prompt_lengths=_array([sequence.prompt_length]),
            output_lengths=_array([sequence.output_length]),
            output_limits=_array([sequence.max_length - sequence.prompt_length]),
            stops=self._stops(sequence.params),
            page_table=_array([[]]),
            status=_array([Status.PREFILL]),
            skips_draft=_array([False], bool),
            sampler=_as_one_row(sampler_of(sequence.params, np)),
            edits=_as_one_row(edits),
        )
        return NewRow(self._slot_of(sequence), _array([start.tile]), row, barred)

    def _slot_of(self, sequence: Sequence) -> Int32[Any, "1"]:
        return _array([self.slots if sequence.slot is None else sequence.slot])

    def _stops(self, params: SamplingParams) -> Any:
        own = [] if params.ignore_eos else [i for i in self.stop_token_ids if i < self.vocab_size]
        stops = np.zeros((1, self.vocab_size), bool)
        stops[0, [*params.stop_token_ids, *own]] = True
        return stops

    def _page_table(self, sequences: list[Sequence], size: int) -> Int32[Any, "size P"]:
        table = np.full((size, pages_for(self.max_model_len)), NO_PAGE, np.int32)
        for row, sequence in enumerate(sequences):
            same = row and sequence is sequences[row - 1]  # copying is faster than converting
            pages = table[row - 1] if same else sequence.pages
            table[row, : len(pages)] = pages
        return table


def _as_one_row[T](settings: T) -> T:
    return jax.tree.map(lambda array: array[None], settings)


def _array(values: Any, dtype: Any = np.int32) -> Any:
    """A numpy array, in the place of the device's."""
    return np.array(values, dtype)

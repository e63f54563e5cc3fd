"""The expert kernel for many tokens on Hopper, whose `wgmma` multiplies faster than `mma`.

The sums of 64 tokens leave no registers for reads in flight. So weights are copied to shared
memory two steps ahead of their use, and the tokens one step ahead. A step is one chunk of columns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import lanes
from pallas_kernels.experts.kernel import CHUNK, QUAD, SLOTS, Block, Sums, Tiles
from pallas_kernels.experts.packing import GROUP, PER_WORD
from pallas_kernels.lanes import Word
from pallas_kernels.layouts import THREADS

COLUMNS = 2 * CHUNK  # one copy holds so many columns' scales, so a row must be a multiple of this
_PIECE = 4  # words that a thread copies at once
_WORDS = GROUP // PER_WORD  # in a group of weights
_LINE = 32  # words: half of a token's chunk, which is a row of a swizzled tile
_TOKEN_STAGES, _WEIGHT_STAGES = 2, 3


class _Memory:
    """Sizes in words. The tokens' stages come first, because `wgmma` needs them aligned."""

    def __init__(self, tiles: Tiles) -> None:
        self.half = tiles.slots * SLOTS * _LINE
        self.words = 2 * tiles.rows * THREADS * _PIECE  # [stream, thread, 4]
        self.weights = self.words + self.words // QUAD  # with the scales, [stream, quad, 4]
        self.size = _TOKEN_STAGES * 2 * self.half + _WEIGHT_STAGES * self.weights

    def tokens_at(self, step: Array) -> Array:
        return lax.rem(step, _TOKEN_STAGES) * (2 * self.half)

    def weights_at(self, step: Array) -> Array:
        return _TOKEN_STAGES * 2 * self.half + lax.rem(step, _WEIGHT_STAGES) * self.weights


class StagedBlock(Block):
    @staticmethod
    def scratch_type(tiles: Tiles) -> Any:
        return plgpu.SMEM((_Memory(tiles).size,), jnp.int32)

    @staticmethod
    def arrange(tiles: Tiles, inputs: Float[Array, "N columns"]) -> Float[Array, "N columns"]:
        """Orders each chunk's columns as the weights stand in the left operand of `wgmma`."""
        chunks = inputs.reshape(-1, QUAD, _WORDS, 2, PER_WORD // 2)
        return chunks.transpose(0, 2, 4, 1, 3).reshape(inputs.shape)

    def run(self) -> None:
        slots = SLOTS * self.tiles.slots
        pl.loop(0, lax.div(self.count + (slots - 1), slots))(lambda i: self._run_slots(i * slots))

    def _run_slots(self, first_slot: Array) -> None:
        tiles, chunks = self.tiles, self.refs.inputs.shape[1] // CHUNK
        # Sixteen threads copy a token's chunk.
        slots = [first_slot + SLOTS * tile + (self.thread >> 4) for tile in range(tiles.slots)]
        copy_tokens = partial(self._copy_tokens, list(map(self.start_of_input, slots)))

        def fetch(copy: Callable[[Array, Array, Array], None], step: Array) -> None:
            place = step, lax.div(step, chunks), lax.rem(step, chunks)
            pl.when(step < tiles.passes * chunks)(lambda: copy(*place))
            lanes.commit_copies()

        fetch(self._copy_weights, jnp.int32(0))
        fetch(copy_tokens, jnp.int32(0))
        fetch(self._copy_weights, jnp.int32(1))

        @pl.loop(0, tiles.passes)
        def _rows(index: Array) -> None:
            def include(chunk: Array, sums: Sums) -> Sums:
                step = index * chunks + chunk
                lanes.wait_for_copies(1)
                lanes.synchronize()
                fetch(copy_tokens, step + 1)
                fetch(self._copy_weights, step + 2)
                return self._multiply(step, chunk, sums)

            sums = lax.fori_loop(0, chunks, include, self.zeros())
            self.store(self.destinations(first_slot), self.first_row(index), sums)

        lanes.synchronize()

    def _copy_tokens(self, starts: list[Word], step: Array, _: Array, chunk: Array) -> None:
        memory, refs = _Memory(self.tiles), self.refs
        slot, piece = self.thread >> 4, self.thread & 15
        swizzled = (piece >> 3) * memory.half + slot * _LINE + ((piece & 7) ^ slot) * _PIECE
        for tile, start in enumerate(starts):
            place = memory.tokens_at(step) + swizzled + tile * SLOTS * _LINE
            column = chunk * CHUNK + piece * PER_WORD
            lanes.start_copy(refs.scratch, place, refs.inputs, start + column)

    def _copy_weights(self, step: Array, index_of_pass: Array, chunk: Array) -> None:
        memory, refs = _Memory(self.tiles), self.refs
        groups = refs.inputs.shape[1] // GROUP
        outputs = self.tiles.thread_outputs(gated=self.gated)
        start = memory.weights_at(step)
        first_group = self.first_row(index_of_pass) * groups
        copy = partial(lanes.start_copy, refs.scratch)
        for number, (words, scales) in enumerate(refs.matrices):
            source = (first_group + chunk * QUAD + self.in_quad) * _WORDS
            for row in range(outputs):
                place = start + (self.thread + (number * outputs + row) * THREADS) * _PIECE
                copy(place, words.at[self.expert], source, plus=row * groups * _WORDS)
            # A lane copies one row's scales for its whole quad, with those of a neighbouring chunk.
            for rows in (self.in_quad + first for first in range(0, outputs, QUAD)):
                quad = (number * outputs + rows) * (THREADS // QUAD) + (self.thread >> 2)
                source = first_group + rows * groups + (chunk & ~1) * QUAD
                copy(start + memory.words + quad * _PIECE, scales.at[self.expert], source)

    def _multiply(self, step: Array, chunk: Array, sums: Sums) -> Sums:
        memory, shared = _Memory(self.tiles), self.refs.scratch
        outputs = self.tiles.thread_outputs(gated=self.gated)
        words_at = memory.weights_at(step) + self.thread * _PIECE
        scales_at = memory.weights_at(step) + (self.thread & ~3) + (chunk & 1) * 2
        scales_at += memory.words + (self.in_quad >> 1)
        groups = []
        for row in range(outputs):
            for stream in range(row, len(self.refs.matrices) * outputs, outputs):
                words = lanes.receive(shared, words_at, plus=stream * THREADS * _PIECE, words=4)
                [scales] = lanes.receive(shared, scales_at, plus=stream * THREADS, words=1)
                groups.append(
                    (words, lanes.int4_factors(lanes.repeat_half(scales, self.thread & 1)))
                )
        for word in range(_WORDS):
            rows = [lanes.unpack_int4(words[word], factors) for words, factors in groups]
            left = [
                [word for pair in zip(upper, lower, strict=True) for word in pair]
                for upper, lower in zip(rows[::2], rows[1::2], strict=True)
            ]
            place = memory.tokens_at(step) + (word // 2 * memory.half + word % 2 * _LINE // 2)
            sums = lanes.wgmma(sums, left, shared, lanes.each(place))
        return sums

"""The expert kernel for many tokens on Hopper, which runs once for gate and up, and once for down.

A block multiplies one batch of an expert's tokens by some of its rows. The sums leave no registers
for reads in flight, so both are copied to shared memory ahead of their use. A step is one chunk of
columns.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels import lanes
from pallas_kernels.experts import wgmma
from pallas_kernels.experts.kernel import CHUNK, QUAD, SLOTS
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed
from pallas_kernels.experts.sorting import Sorted
from pallas_kernels.lanes import Real, Word
from pallas_kernels.layouts import THREADS

COLUMNS = 2 * CHUNK  # one copy holds so many columns' scales, so a row must be a multiple of this
_PIECE = 4  # words that a thread copies at once
_LINE = 32  # words: half of a token's chunk, which is a row of a swizzled tile
_QUADS = THREADS // QUAD
_SCALE_CHUNKS = 4  # whose scales fill a sector of memory, and so are copied together


class Tiles(NamedTuple):
    rows: int  # tiles of 64 weight rows: 2 or 4
    sizes: tuple[int, ...]  # counts of tokens that have a body of their own; rising
    stages: int  # steps whose copies are in shared memory or on their way
    passes: int = 1  # over new rows, in one block
    unpacked: int = 2  # words of a row that are unpacked before their products start: 1, 2 or 4


class _Shared(NamedTuple):
    """The first three are rings of stages."""

    tokens: Any  # [stage, half, slot, line]
    words: Any  # [stage, row, thread, 4]
    scales: Any  # [stage, pair of chunks, row, quad, 8]
    sources: Any  # [slot]: where its token starts, or `NOTHING`
    targets: Any  # [slot]: where its results start, or `NOTHING`
    factors: Any  # [slot]: of its activations


def multiply(
    name: str,
    tiles: Tiles,
    order: Sorted,
    inputs: Float[Array, "N columns"],
    routing_weights: Float32[Array, "T k"],
    matrices: Sequence[Packed],
) -> Float[Array, "T*k outputs"]:
    """`matrices` are gate and up, or down. Activations are arranged, and times `INT4_GAIN`."""
    outputs, chunks = matrices[0].words.shape[1], inputs.shape[1] // CHUNK
    row_blocks = outputs * len(matrices) // (64 * tiles.rows * tiles.passes)
    together = math.gcd(chunks, _SCALE_CHUNKS)
    words = 2 * tiles.rows * THREADS * _PIECE
    scale_stages = 1 + pl.cdiv(tiles.stages - 1, together)
    shared = _Shared(
        plgpu.SMEM((min(tiles.stages, chunks), 2 * tiles.sizes[-1] * _LINE), jnp.int32),
        plgpu.SMEM((tiles.stages, words), jnp.int32),
        plgpu.SMEM((scale_stages, together * words // QUAD), jnp.bfloat16),
        *(plgpu.SMEM((THREADS,), dtype) for dtype in (jnp.int32, jnp.int32, jnp.float32)),
    )
    return lanes.kernel(
        partial(_kernel, tiles, row_blocks),
        out_type=jax.ShapeDtypeStruct((routing_weights.size, outputs), inputs.dtype),
        scratch_types=[shared],
        grid=(len(order.batches) * row_blocks,),
        grid_names=("block",),
        kernel_name=name,
    )(order.batches, order.members, inputs, routing_weights, list(matrices))


def _kernel(tiles: Tiles, row_blocks: int, batches: Any, members: Any, *refs: Any) -> None:
    # Neighbouring blocks run together, and find each other's tokens and weights in L2.
    batch, row_block = (f(lax.axis_index("block"), row_blocks) for f in (lax.div, lax.rem))
    start, count = batches[batch, 0], batches[batch, 1]

    @pl.when(count > 0)
    def _run() -> None:
        block = _Block(tiles, lax.div(start, members.shape[1]), row_block, *refs)
        block.note_slots(members, start, count)
        block.run(count)


def _stage(ring: Any, step: Array) -> Array:
    stages, size = ring.shape
    return lax.rem(step, stages) * size


class _Block:
    def __init__(self, tiles: Tiles, expert: Array, row_block: Array, *refs: Any) -> None:
        self.tiles = tiles
        self.expert = expert
        self.row_block = row_block
        self.inputs, self.routing_weights, self.matrices, self.out, self.shared = refs
        self.gated = len(self.matrices) == 2
        self.outputs = 2 * tiles.rows // len(self.matrices)  # neighbouring ones, in each thread
        self.chunks = self.inputs.shape[1] // CHUNK
        self.groups = self.inputs.shape[1] // GROUP
        self.together = math.gcd(self.chunks, _SCALE_CHUNKS)
        self.thread = lanes.thread_ids()
        self.in_quad = self.thread & 3

    def note_slots(self, members: Any, start: Array, count: Array) -> None:
        shared, slot = self.shared, self.thread
        [choice] = lanes.read(members, start + jnp.minimum(slot, count - 1))
        row = lax.div(choice, self.routing_weights.shape[1]) if self.gated else choice
        for table, offset in (
            (shared.sources, row * self.inputs.shape[1]),
            (shared.targets, choice * self.out.shape[1]),
        ):
            offset = jnp.where(slot < count, offset, lanes.NOTHING)
            lanes.write_shared(table, slot, offset, slot >= 0)
        if self.gated:
            [weight] = lanes.read_reals(self.routing_weights, choice)
            lanes.write_shared(shared.factors, slot, weight * lanes.INT4_GAIN**2, slot >= 0)
        lanes.synchronize()

    def run(self, count: Array) -> None:
        tiles, ahead = self.tiles, self.tiles.stages - 1
        pl.loop(0, ahead)(self._fetch)

        @pl.loop(0, tiles.passes)
        def _rows(index: Array) -> None:
            def include(chunk: Array, sums: list[list[Real]]) -> list[list[Real]]:
                step = index * self.chunks + chunk
                lanes.wait_for_copies(ahead - 1)
                pl.when(self._copies_tokens(index))(lanes.show_to_wgmma)
                lanes.synchronize()
                self._fetch(step + ahead)
                return wgmma.multiply_chunk(
                    sums, *self._places(step), count, tiles.sizes, tiles.unpacked
                )

            zeros = [[lanes.each(0, jnp.float32)] * (tiles.sizes[-1] // 2)] * tiles.rows
            self._store(index, lax.fori_loop(0, self.chunks, include, zeros))

    def _first_output(self, index_of_pass: Array) -> Word:
        quad = (self.row_block * self.tiles.passes + index_of_pass) * _QUADS + (self.thread >> 2)
        return quad * self.outputs

    def _row(self, output: Any) -> Any:
        """The row of weights. The activations come out as `sorting` arranges the tokens."""
        if not self.gated:
            return output
        moved = (output & 6) << 4 | (output & 96) >> 2 | (output & 1) << 2 | (output & 24) >> 3
        return output & -CHUNK | moved

    def _copies_tokens(self, index_of_pass: Array) -> Array:
        """Short rows stay in shared memory for all passes."""
        return (index_of_pass == 0) | (self.chunks > self.tiles.stages)

    def _fetch(self, step: Array) -> None:
        index_of_pass, chunk = lax.div(step, self.chunks), lax.rem(step, self.chunks)

        @pl.when(index_of_pass < self.tiles.passes)
        def _copy() -> None:
            group = self._row(self._first_output(index_of_pass)) * self.groups + chunk * QUAD
            self._copy_words(step, group)
            pl.when(lax.rem(chunk, self.together) == 0)(lambda: self._copy_scales(step, group))
            pl.when(self._copies_tokens(index_of_pass))(lambda: self._copy_tokens(step, chunk))

        lanes.commit_copies()

    def _copy_words(self, step: Array, group: Word) -> None:
        place = _stage(self.shared.words, step) + self.thread * _PIECE
        source = (group + self.in_quad) * _PIECE
        for row in range(2 * self.tiles.rows):
            output, matrix = divmod(row, len(self.matrices))
            words = self.matrices[matrix].words.at[self.expert]
            plus = self._row(output) * self.groups * _PIECE
            target = place + row * wgmma.WORDS_APART
            lanes.start_copy(self.shared.words, target, words, source, plus=plus)

    def _copy_scales(self, step: Array, group: Word) -> None:
        """A quad's lanes share out its rows' pieces."""
        pieces = self.together // 2
        place = self._scales_at(step)
        piece = self.in_quad & (pieces - 1)
        for first in range(0, self.outputs, QUAD // pieces):
            output = (first + lax.div(self.in_quad, pieces)) & (self.outputs - 1)
            source = group + self._row(output) * self.groups + piece * 2 * QUAD
            for index, matrix in enumerate(self.matrices):
                row = piece * 2 * self.tiles.rows + output * len(self.matrices) + index
                scales = matrix.scales.at[self.expert]
                target = place + row * wgmma.SCALES_APART
                lanes.start_copy(self.shared.scales, target, scales, source)

    def _copy_tokens(self, step: Array, chunk: Array) -> None:
        """Sixteen threads copy a token's chunk. What empty slots hold reaches no result."""
        shared, slots = self.shared, self.tiles.sizes[-1]
        slot, piece = self.thread >> 4, self.thread & 15
        swizzled = ((piece >> 3) * slots + slot) * _LINE + ((piece & 7) ^ slot) * _PIECE
        place, column = _stage(shared.tokens, step) + swizzled, chunk * CHUNK + piece * PER_WORD
        firsts = range(0, slots, SLOTS)
        starts = [lanes.receive(shared.sources, slot, plus=first, words=1)[0] for first in firsts]
        for first, start in zip(firsts, starts, strict=True):
            target = place + first * _LINE
            lanes.start_copy(shared.tokens, target, self.inputs, start + column, optional=True)

    def _scales_at(self, step: Array) -> Word:
        stage = _stage(self.shared.scales, lax.div(step, self.together))
        return stage + (self.thread >> 2) * (2 * QUAD)

    def _places(self, step: Array) -> tuple[wgmma.Place, wgmma.Place, wgmma.Place]:
        shared, chunk = self.shared, lax.rem(step, self.together)
        pair = (chunk >> 1) * (2 * self.tiles.rows * wgmma.SCALES_APART)
        return (
            (shared.words, _stage(shared.words, step) + self.thread * _PIECE),
            (shared.scales, self._scales_at(step) + pair + (chunk & 1) * QUAD + self.in_quad),
            (shared.tokens, lanes.each(_stage(shared.tokens, step))),
        )

    def _store(self, index_of_pass: Array, sums: list[list[Real]]) -> None:
        output = self._first_output(index_of_pass)
        for first in range(0, self.tiles.sizes[-1], SLOTS):
            read = partial(lanes.receive, offsets=2 * self.in_quad, plus=first, words=2)
            factors = read(self.shared.factors) if self.gated else None
            for side, target in enumerate(read(self.shared.targets)):
                values = [tile[first // 2 + side + half] for tile in sums for half in (0, 2)]
                if factors:
                    pairs = zip(values[::2], values[1::2], strict=True)
                    gain, factor = lanes.INT4_GAIN, factors[side]
                    values = [lanes.silu(gate * gain) * (up * factor) for gate, up in pairs]
                words = list(map(lanes.pack, values[::2], values[1::2]))
                lanes.write(self.out, target + output, words, target >= 0)

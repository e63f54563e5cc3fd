"""The INT4 expert kernel on `mma`, which runs once for gate and up, and once for down.

Weights go from global memory straight to registers, as the left operand of `mma`, so a tile
needs only 8 tokens. A sum does not care about the order of its terms: each thread reads one
whole group of a row, in the checkpoint's own packing, and the token's matching 32 columns.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import lanes
from pallas_kernels.experts.members import Routing, list_members
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed
from pallas_kernels.lanes import Mask, Real, Word
from pallas_kernels.layouts import LANES, THREADS, WARPS

QUAD = 4  # lanes that share a row
CHUNK = QUAD * GROUP  # the columns that they read at once
SLOTS = 8  # tokens in a tile of `mma`

Sums = list[list[list[Real]]]  # [row tile][slot tile][4 registers]
Stream = tuple[list[Word], Word]  # one group of one row: its words, and its scale twice


class Tiles(NamedTuple):
    rows: int  # tiles of 16 weight rows that a warp holds
    slots: int  # tiles of 8 tokens
    chunks: int  # read in one loop step
    splitting_warps: int  # 4 if the warps split the columns, 1 if they split the rows
    passes: int  # over new rows, in one block
    fewer_slots: tuple[int, ...] = ()  # rising; for an expert whose tokens fit in them

    def thread_outputs(self, *, gated: bool) -> int:
        """A gated tile's 16 rows are 8 of gate and 8 of up."""
        return self.rows if gated else 2 * self.rows

    def block_outputs(self, *, gated: bool) -> int:
        threads = THREADS // QUAD // self.splitting_warps
        return threads * self.thread_outputs(gated=gated) * self.passes


class Refs(NamedTuple):
    inputs: Any  # [T, hidden], or [choices, width] for down
    expert_ids: Any  # [choices]
    routing_weights: Any  # [T, k], or None for down
    matrices: Sequence[Packed]  # gate and up, or down
    out: Any  # [choices, width], or [choices, hidden] for down
    members: Any
    counters: Any
    scratch: Any  # partial sums, or the stages


class Destination(NamedTuple):
    """Of one token's results."""

    choice: Word
    live: Mask
    factor: Real | float


def expert_kernel(routing: Routing, tiles: Tiles, *arguments: Any) -> None:
    refs = Refs(*arguments)
    span, owner = lax.axis_index("span"), lax.axis_index("owner")
    expert, count = list_members(routing, span, owner, refs.expert_ids, refs.members, refs.counters)
    too_few = 0
    for slots in tiles.fewer_slots:
        block = Block(routing, tiles._replace(slots=slots), refs, expert, count)
        pl.when((count > too_few) & (count <= SLOTS * slots))(block.run)
        too_few = SLOTS * slots
    pl.when(count > too_few)(Block(routing, tiles, refs, expert, count).run)


class Block:
    @staticmethod
    def scratch_type(tiles: Tiles) -> Any:
        partial_sums = tiles.rows * tiles.slots * 4 * THREADS
        return plgpu.SMEM((partial_sums if tiles.splitting_warps > 1 else 1,), jnp.float32)

    @staticmethod
    def arrange(tiles: Tiles, inputs: Float[Array, "N columns"]) -> Float[Array, "N columns"]:
        """Orders each chunk so that a quad reads adjacent bytes. It pays only for many tokens."""
        if tiles.slots == 1:
            return inputs
        chunks = inputs.reshape(-1, QUAD, GROUP // PER_WORD, 2, PER_WORD // 2)
        return chunks.transpose(0, 2, 1, 4, 3).reshape(inputs.shape)

    def __init__(
        self, routing: Routing, tiles: Tiles, refs: Refs, expert: Array, count: Array
    ) -> None:
        self.routing = routing
        self.tiles = tiles
        self.refs = refs
        self.expert = expert
        self.count = count
        self.gated = len(refs.matrices) == 2
        self.thread = lanes.thread_ids()
        self.quad = (self.thread >> 2) & 7
        self.in_quad = self.thread & 3
        # This warp's share of the columns. It is 0 in all warps if they split the rows.
        self.share = (self.thread >> 5) & (tiles.splitting_warps - 1)

    def run(self) -> None:
        slots, passes = SLOTS * self.tiles.slots, self.tiles.passes

        @pl.loop(0, lax.div(self.count + (slots - 1), slots) * passes)
        def _tile(step: Array) -> None:
            first_slot = lax.div(step, passes) * slots
            row = self.first_row(lax.rem(step, passes))
            sums = self.multiply(first_slot, row)
            self.store(self.destinations(first_slot), row, self.join_warps(sums))

    def first_row(self, index_of_pass: Array) -> Word:
        """Each thread has consecutive rows, so that it can store them together."""
        quads = THREADS // QUAD // self.tiles.splitting_warps
        row_block = lax.axis_index("rows") * self.tiles.passes + index_of_pass
        quad = row_block * quads + ((self.thread >> 2) & (quads - 1))
        return quad * self.tiles.thread_outputs(gated=self.gated)

    def start_of_input(self, slot: Word) -> Word:
        choice = self._member(slot)
        row = lax.div(choice, self.routing.per_token) if self.gated else choice
        return row * self.refs.inputs.shape[1]

    def zeros(self) -> Sums:
        return [[[lanes.each(0, jnp.float32)] * 4] * self.tiles.slots] * self.tiles.rows

    def multiply(self, first_slot: Array, row: Word) -> Sums:
        tiles, inputs = self.tiles, self.refs.inputs
        slots = [first_slot + SLOTS * tile + self.quad for tile in range(tiles.slots)]
        sources = list(map(self.start_of_input, slots))
        groups_a_step = QUAD * tiles.chunks * tiles.splitting_warps

        def step(index: Array, sums: Sums) -> Sums:
            group = index * groups_a_step + self.share * (QUAD * tiles.chunks) + self.in_quad
            weights = [self._read_weights(row, group, chunk) for chunk in range(tiles.chunks)]
            starts = [source + group * GROUP for source in sources]
            for chunk, streams in enumerate(weights):
                groups = [(words, lanes.int4_factors(scales)) for words, scales in streams]
                for word in range(GROUP // PER_WORD):
                    left = [lanes.unpack_int4(words[word], factors) for words, factors in groups]
                    right = [self._read_inputs(start, chunk, word) for start in starts]
                    sums = add_unpacked(sums, left, right)
            return sums

        return lax.fori_loop(0, inputs.shape[1] // (GROUP * groups_a_step), step, self.zeros())

    def join_warps(self, sums: Sums) -> Sums:
        if self.tiles.splitting_warps == 1:
            return sums
        shared, (registers, structure) = self.refs.scratch, jax.tree.flatten(sums)
        for index, value in enumerate(registers):
            lanes.write_shared(shared, self.thread + index * THREADS, value, self.thread >= 0)
        lanes.synchronize()
        lane = self.thread & (LANES - 1)
        totals = [
            sum(lanes.read_shared(shared, lane + (i * THREADS + w * LANES)) for w in range(WARPS))
            for i in range(len(registers))
        ]
        lanes.synchronize()
        return jax.tree.unflatten(structure, totals)

    def destinations(self, first_slot: Array) -> list[Destination]:
        """Two for each slot tile. The routing weight multiplies the activations."""
        destinations = []
        for index in range(2 * self.tiles.slots):
            slot = first_slot + (SLOTS * (index // 2) + index % 2) + 2 * self.in_quad
            choice = self._member(slot)
            weight = lanes.read_reals(self.refs.routing_weights, choice)[0] if self.gated else 1.0
            live = (slot < self.count) & (self.share == 0)
            destinations.append(Destination(choice, live, weight))
        return destinations

    def store(self, destinations: list[Destination], row: Word, sums: Sums) -> None:
        out = self.refs.out
        for index, (choice, live, factor) in enumerate(destinations):
            tile, column = divmod(index, 2)
            values = [total * lanes.INT4_GAIN for rows in sums for total in rows[tile][column::2]]
            if self.gated:
                pairs = zip(values[::2], values[1::2], strict=True)
                values = [lanes.silu(gate) * up * factor for gate, up in pairs]
            offset = choice * out.shape[1] + row
            if len(values) == 1:
                lanes.write_half(out, offset, values[0], live)
            else:
                lanes.write(out, offset, list(map(lanes.pack, values[::2], values[1::2])), live)

    def _member(self, slot: Word) -> Word:
        """Empty slots repeat the last choice, whose row is in the cache anyway."""
        return lanes.read_shared(self.refs.members, jnp.minimum(slot, self.count - 1))

    def _read_weights(self, row: Word, group: Word, chunk: int) -> list[Stream]:
        groups, words_a_group = self.refs.inputs.shape[1] // GROUP, GROUP // PER_WORD
        start, streams = row * groups + group, []
        # Bypassing L1 is faster, except for gate and up beyond one tile of tokens.
        cached = self.gated and self.routing.tokens > SLOTS
        read = partial(lanes.read, words=words_a_group) if cached else lanes.read_once
        for index in range(self.tiles.thread_outputs(gated=self.gated)):
            plus = index * groups + chunk * QUAD
            for words, scales in self.refs.matrices:
                levels = read(
                    words.at[self.expert], start * words_a_group, plus=plus * words_a_group
                )
                streams.append((levels, lanes.read_twice(scales.at[self.expert], start, plus=plus)))
        return streams

    def _read_inputs(self, start: Word, chunk: int, word: int) -> list[Word]:
        if self.tiles.slots > 1:
            start = start - self.in_quad * (GROUP - PER_WORD)
            return lanes.read(self.refs.inputs, start, plus=chunk * CHUNK + word * GROUP, words=4)
        words = lanes.read(self.refs.inputs, start, plus=chunk * CHUNK + word * PER_WORD, words=4)
        return pair_columns(words)


def pair_columns(words: list[Word]) -> list[Word]:
    """Eight neighbouring columns, paired as `unpack_int4` pairs the weights."""
    return [*lanes.interleave(words[0], words[2]), *lanes.interleave(words[1], words[3])]


def add_unpacked(sums: Sums, left: list[list[Word]], right: list[list[Word]]) -> Sums:
    for i in (0, 2):
        sums = [
            [
                lanes.mma(total, [upper[i], lower[i], upper[i + 1], lower[i + 1]], pairs[i : i + 2])
                for total, pairs in zip(row_sums, right, strict=True)
            ]
            for row_sums, upper, lower in zip(sums, left[::2], left[1::2], strict=True)
        ]
    return sums

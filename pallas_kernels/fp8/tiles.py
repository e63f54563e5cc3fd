"""Turns FP8 rows into a tensor core's bfloat16 operand, in place in shared memory.

A tile's words land on the second half of its latent's columns. Each thread widens pieces of one
row: the high bytes stay where they are, and the low bytes go to the same place in the first half.
So no thread touches another's words, and the swizzle does not matter.
"""

import math
from typing import Any, NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import lanes
from pallas_kernels.attention.geometry import BAND
from pallas_kernels.attention.products import COLUMNS
from pallas_kernels.fp8.rows import DTYPE, LEAST_EXPONENT
from pallas_kernels.layouts import THREADS, WARPS
from pallas_kernels.ptx import ptx

RANK_MULTIPLE = 2 * COLUMNS
_PIECE, _PIECES = 8, 8  # columns that a thread moves at once, and how many of those a swizzle spans
_BLOCK_BYTES = 2 * BAND * COLUMNS  # a band's share of 64 columns, which is contiguous


class Stages(NamedTuple):
    """Three views of the same shared memory."""

    values: Any  # [stages, keys, width] of bfloat16
    words: Any  # the same of int16, to copy rows into
    flat: Any


class Part(NamedTuple):
    """A run of a tile's widening, in fractions of it."""

    start: float
    stop: float


WHOLE = Part(0, 1)


def stages_type(values: Any) -> Any:
    """Shared memory that unpacks to `Stages`, given the type of its `values`."""
    words = plgpu.SMEM(values.shape, DTYPE, transforms=values.transforms)
    return plgpu.RefUnion(values, words, plgpu.SMEM((math.prod(values.shape),), DTYPE))


def landed_type(values: Any) -> Any:
    """For each stage, the barrier that `start_rows` completes."""
    stages, keys, _ = values.shape
    return plgpu.Barrier(num_arrivals=keys // BAND, num_barriers=stages)


def start_rows(stages: Stages, slot: Array, rows: Any, landed: Any) -> None:
    """Starts to copy `rows` [keys, row] to the last columns of a stage."""
    keys, width = rows.shape
    columns = slice(stages.words.shape[-1] - width, None)

    @plgpu.warp_map  # which spares a barrier for each copy
    def _copy_bands(warp: Array) -> None:
        for first in range(0, keys // BAND, WARPS):
            band = pl.ds((first + warp) * BAND, BAND)
            place = stages.words.at[slot, band, columns]
            plgpu.copy_gmem_to_smem(rows.at[band], place, landed.at[slot])


def start_rotary_keys(stages: Stages, slot: Array, words: Any, barrier: Any) -> None:
    """For stages that hold nothing else. These words are bfloat16 already."""
    plgpu.copy_gmem_to_smem(words, stages.words.at[slot], barrier)


def widen(stages: Stages, slot: Array, rank: int, part: Part = WHOLE) -> None:
    """Widens a part of each row that has landed in a stage. The caller commits shared memory."""
    _, keys, width = stages.values.shape
    thread = lanes.thread_ids()
    row = thread & (keys - 1)
    in_band = row & (BAND - 1)
    # The swizzle puts a row's piece i at i ^ in_band, so eight neighbours use different banks.
    first_piece = (slot * keys + row - in_band) * width + in_band * (COLUMNS + _PIECE)
    pieces = _PIECES * keys // THREADS  # that a thread takes in each block
    skipped_bytes = lax.div(thread, keys) * (pieces * _PIECE * 2)
    text = _widening(pieces, rank // RANK_MULTIPLE, part)
    ptx(text, [], [skipped_bytes], (stages.flat, first_piece), ordered=True)


def _widening(pieces: int, blocks: int, part: Part) -> str:
    """PTX for a thread whose row starts at $0, and whose share of each block is $1 bytes in."""
    places = [(piece, block) for piece in range(pieces) for block in range(blocks)]
    places = places[round(part.start * len(places)) : round(part.stop * len(places))]

    def at(index: int, half: int) -> str:
        piece, block = places[index]
        return f"[piece{piece} + {(half * blocks + block) * _BLOCK_BYTES}]"

    def vector(name: str) -> str:
        return "{" + ", ".join(f"{name}{word}" for word in range(4)) + "}"

    def load(index: int) -> str:
        # Without `volatile`, ptxas saves registers by putting each load just before its use.
        return f"ld.volatile.shared.v4.b32 {vector(f'in{index}_')}, {at(index, 1)};"

    lines = [f".reg .b32 factor, out<4>, piece<{pieces}>;"]
    lines += [f".reg .b32 in{index}_<4>;" for index in range(len(places))]
    # The factor is the scale times 2^120, in both halves of a word.
    lines += [
        f"ld.shared.v2.b32 {{out0, out1}}, [$0 + {2 * blocks * _BLOCK_BYTES}];",
        "and.b32 out0, out0, 0x10001; and.b32 out1, out1, 0x10001; mad.lo.u32 out0, out1, 4, out0;",
        "shr.u32 out1, out0, 15; or.b32 out0, out0, out1; and.b32 out0, out0, 15;",
        f"mad.lo.u32 factor, out0, 0x800080, {(127 + 120 + LEAST_EXPONENT) * 0x800080};",
        "xor.b32 piece0, $0, $1;",
    ]
    lines += [f"xor.b32 piece{i}, piece0, {2 * _PIECE * i};" for i in range(1, pieces)]
    lines.append(load(0))
    for index in range(len(places)):
        if index + 1 < len(places):
            lines.append(load(index + 1))
        for half, selector in enumerate((0xA280, 0xB391)):
            # A code's sign is extended, and its other bits move to a bfloat16's places. That is
            # its value times 2^-120, for subnormal codes too, which the factor undoes.
            lines += [
                f"prmt.b32 out{word}, in{index}_{word}, 0, {selector:#x}; "
                f"shl.b32 out{word}, out{word}, 4; and.b32 out{word}, out{word}, 0x87f087f0; "
                f"mul.rn.bf16x2 out{word}, out{word}, factor;"
                for word in range(4)
            ]
            lines.append(f"st.volatile.shared.v4.b32 {at(index, half)}, {vector('out')};")
    return "{ " + " ".join(lines) + " }"

"""One step of the kernel for many tokens: unpacks INT4 weights, and multiplies them by `wgmma`.

It is a single piece of PTX, so that the compiler moves no register that a running product uses,
and so that a body for each count of tokens costs nothing to lower.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import lanes
from pallas_kernels.lanes import Real, Word
from pallas_kernels.layouts import THREADS
from pallas_kernels.ptx import ptx

Place = tuple[Any, Word]  # an array in shared memory, and each thread's offset in it

# From one of a thread's rows to its next.
WORDS_APART = 4 * THREADS
SCALES_APART = 2 * THREADS


def multiply_chunk(
    sums: list[list[Real]],
    words: Place,
    scales: Place,
    tokens: Place,
    count: Array,
    sizes: Sequence[int],
    unpacked: int,
) -> list[list[Real]]:
    """For each row tile, the block's [64, N] + [64, 128] @ [128, N]. Only Hopper has this.

    Args:
        sums: [row tile][N / 2], where each four are the sums of one `lanes.mma`.
        words, scales: one group of the thread's first row. It has two rows in each tile.
        tokens: two swizzled tiles of [N, 64].
        count: of tokens. Only the least of `sizes` that holds them is multiplied.
        sizes: rising multiples of 8, up to N.
        unpacked: how many of a row's four words are unpacked at a time.
    """
    flat = [total for row_tile in sums for total in row_tile]
    words_at, scales_at, tokens_at, live = (f"${2 * len(flat) + index}" for index in range(4))
    each = len(sums[0])
    lines = [
        ".reg .b32 word<8>, factor<6>, left<32>, scale, first, low;",
        ".reg .b16 half; .reg .b64 right; .reg .pred fits;",
        # A descriptor is the address over 16, a stride of 1,024 bytes, and the widest swizzle.
        f"bfe.u32 first, {tokens_at}, 4, 14; or.b32 first, first, 0x10000;",
    ]
    for size in sizes:
        if size < sizes[-1]:
            lines.append(f"setp.le.s32 fits, {live}, {size}; @!fits bra.uni ABOVE{size};")
        for tile in range(len(sums)):
            totals = ", ".join(f"${tile * each + index}" for index in range(size // 2))
            lines += [_read_row(words_at, scales_at, tile, side) for side in (0, 1)]
            for start in range(0, 4, unpacked):
                for word in range(start, start + unpacked):
                    lines += [_unpack(word, side) for side in (0, 1)]
                lines.append("wgmma.fence.sync.aligned;")
                for step in range(2 * start, 2 * (start + unpacked)):
                    lines += _product(totals, size, step, sizes[-1])
                # The next words are unpacked while these products run.
                lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")
        lines.append(f"wgmma.wait_group.sync.aligned 0; bra.uni DONE; ABOVE{size}:")
    text = "\n".join(["{", *lines, "DONE: }"])
    addresses = [lanes.shared_address(*place) for place in (words, scales, tokens)]
    values = [*flat, *addresses, lanes.each(count)]
    flat = ptx(text, [jnp.float32] * len(flat), values, ordered=True, in_place=True)
    return [flat[start : start + each] for start in range(0, len(flat), each)]


def _read_row(words_at: str, scales_at: str, tile: int, side: int) -> str:
    row = 2 * tile + side
    words = ", ".join(f"word{4 * side + index}" for index in range(4))
    return (
        f"ld.shared.v4.b32 {{{words}}}, [{words_at} + {4 * row * WORDS_APART}]; "
        f"ld.shared.b16 half, [{scales_at} + {2 * row * SCALES_APART}]; "
        f"mov.b32 scale, {{half, half}}; {lanes.int4_factors_text(_factors(side), 'scale')}"
    )


def _factors(side: int) -> list[str]:
    return [f"factor{3 * side + index}" for index in range(3)]


def _unpack(word: int, side: int) -> str:
    pairs = [f"left{8 * word + 2 * pair + side}" for pair in range(4)]
    return lanes.unpack_int4_text(pairs, f"word{4 * side + word}", _factors(side))


def _product(totals: str, size: int, step: int, slots: int) -> list[str]:
    """Of the 16 columns at `step`."""
    left = ", ".join(f"left{4 * step + index}" for index in range(4))
    offset = step // 4 * slots * 128 + step % 4 * 32
    return [
        f"add.u32 low, first, {offset // 16}; mov.b64 right, {{low, 0x40000040}};",
        f"wgmma.mma_async.sync.aligned.m64n{size}k16.f32.bf16.bf16",
        f"{{{totals}}}, {{{left}}}, right, 1, 1, 1, 0;",
    ]

"""Which products the wide kernel takes, and how each is tiled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.backends import Card

TOKENS = 64  # in a tile
STEP = 128  # columns that a block copies at once
STRIP = 8  # tokens whose sums a block adds up at once
_LEAST_TOKENS = 24  # fewer are faster on `mma`
_CLUSTERS = 2, 4, 8
_LEAST_STEPS = 7  # a block with fewer loses more to its cluster's barriers than it gains
_SHARED_BYTES = 200 * 1024
# Of the multiprocessors. A cluster cannot span their groups, so large ones leave some idle.
_BUSY_IN_LARGE_CLUSTERS = 0.85


class WideTiles(NamedTuple):
    rows: int  # of the matrix: 32 or 64
    cluster: int  # blocks

    @property
    def stages(self) -> int:
        """The steps that shared memory holds."""
        return _SHARED_BYTES // (2 * STEP * (TOKENS + self.rows))


def choose_wide_tiles(
    tokens: int, outputs: Sequence[int], inputs: int, card: Card
) -> WideTiles | None:
    """`outputs` has the rows of each matrix in the launch. The rules were fitted on an H200.

    None if the kernel does not suit. With more tiles than run at once, cuBLAS is faster.
    """
    if not card.wgmma or tokens < _LEAST_TOKENS or tokens % STRIP:
        return None
    for rows in (32, 64) if tokens <= TOKENS else (64,):
        count = pl.cdiv(tokens, TOKENS) * sum(outputs) // rows
        if math.gcd(*outputs) % rows == 0 and count <= card.multiprocessors:
            return WideTiles(rows, _largest_cluster(count, inputs // STEP, card))
    return None


def _largest_cluster(count: int, steps: int, card: Card) -> int:
    def fits(size: int) -> bool:
        at_once = card.multiprocessors * (_BUSY_IN_LARGE_CLUSTERS if size > 2 else 1)
        return count * size <= at_once and steps >= size * _LEAST_STEPS

    return max(filter(fits, _CLUSTERS), default=1)

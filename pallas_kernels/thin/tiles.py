"""Which products of a matrix and a few tokens the kernels take, and how each is tiled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.backends import Card
from pallas_kernels.layouts import THREADS, WARPS

MAX_TOKENS = 40  # in a block
SLOTS = 8  # tokens that one `mma` multiplies. Each has a slot, and together they are a slot tile
PIECE = 8  # columns that a thread reads at once
STEP = 128  # columns that a block reads at once
WORDS = PIECE // 2  # that hold them
_PADDING = 4  # keeps different tokens' partial sums in different banks
_TILE_ROWS = 16
_FEW_TOKEN_READS = 16  # up to this many in a thread, sharing them among warps does not pay
_LEAST_STEPS = 14  # a block with fewer steps loses more to its cluster's barriers than it gains
_SHORT_TRIP, _LONG_TRIP = 16, 28  # the most steps to unroll, when warps share the tokens' reads
_MAX_PRODUCTS = 32  # of a row tile and a slot tile, in one trip of a thread's loop


class Scratch(NamedTuple):
    inbox: Any  # [sender, token, pitch]: partial sums of the outputs that this block owns
    token_pieces: Any  # [step, slot tile, thread, 4]: read by one warp, and used by several


class Tiles(NamedTuple):
    rows: int  # tiles of 16 weight rows in a warp; a power of two
    cluster: int  # blocks: 1, 2, 4 or 8
    unroll: int  # steps whose weights are in flight together; a multiple of `sharing`
    sharing: int = 1  # warps that take the same columns of different rows: 1, 2 or 4

    @property
    def pairs(self) -> int:
        """The row pairs of one cluster: neighbouring rows, or one of gate and one of up."""
        return 8 * self.rows * self.sharing

    @property
    def warps(self) -> int:
        return WARPS * self.cluster

    @property
    def step(self) -> int:
        """The columns that a block reads at once."""
        return STEP // self.sharing

    @property
    def senders(self) -> int:
        """The warps that contribute to each output."""
        return self.warps // self.sharing

    @property
    def owned_pairs(self) -> int:
        return self.pairs // self.cluster

    @property
    def pitch(self) -> int:
        """Floats for one token from one sender, in a block's inbox."""
        return 2 * self.owned_pairs + (_PADDING if self.owned_pairs >= 8 else 0)

    def scratch_type(self, tokens: int) -> Scratch:
        pieces = pl.cdiv(tokens, SLOTS) * THREADS * (self.unroll // self.sharing)
        return Scratch(
            inbox=plgpu.SMEM((self.senders * tokens * self.pitch,), jnp.float32),
            token_pieces=plgpu.SMEM((pieces * WORDS if self.sharing > 1 else 1,), jnp.int32),
        )

    def grid(self, **axes: int) -> dict[str, Any]:
        """Options for `lanes.kernel`, with a cluster at each point of `axes`."""
        cluster = {"cluster": (self.cluster,), "cluster_names": ("member",)}
        grid = {"grid": tuple(axes.values()), "grid_names": tuple(axes)}
        return grid | cluster if self.cluster > 1 else grid


def why_unsupported(dtype: DTypeLike, outputs: Sequence[int], inputs: Sequence[int]) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    if math.gcd(*outputs) % _TILE_ROWS or math.gcd(*inputs) % STEP:
        return f"its matrices need rows in multiples of {_TILE_ROWS}, and columns of {STEP}"
    return None


def choose_tiles(tokens: int, outputs: Sequence[int], inputs: int, card: Card) -> Tiles:
    """`outputs` has the rows of each matrix in the launch. The rules were fitted on an H100."""
    slot_tiles = -(-tokens // SLOTS)
    row_tiles = [count // _TILE_ROWS for count in outputs]
    steps = inputs // STEP
    one_wave = 2 * card.multiprocessors

    def largest_cluster(clusters: int, least_steps: int) -> int:
        sizes = [size for size in (2, 4, 8) if steps % size == 0 and steps >= size * least_steps]
        return max([1, *(size for size in sizes if clusters * size <= one_wave)])

    tokens_outweigh_rows = slot_tiles > 1 and slot_tiles * steps > _FEW_TOKEN_READS
    if tokens_outweigh_rows and math.gcd(*row_tiles) % WARPS == 0:
        clusters = sum(row_tiles) // WARPS
        cluster = largest_cluster(clusters, least_steps=1)
        unroll = WARPS * steps // cluster
        # Long blocks need many registers, and large clusters of those do not all start at once.
        alone = clusters * cluster <= card.multiprocessors and slot_tiles == 2
        longest = _LONG_TRIP if alone else _SHORT_TRIP
        return Tiles(1, cluster, unroll if unroll <= longest else WARPS, sharing=WARPS)
    rows = math.gcd(*row_tiles, 2) if sum(row_tiles) > one_wave else 1
    cluster = largest_cluster(sum(row_tiles) // rows, least_steps=_LEAST_STEPS)
    counts = range(1, _MAX_PRODUCTS // (rows * slot_tiles) + 1)
    return Tiles(rows, cluster, max(count for count in counts if steps // cluster % count == 0))

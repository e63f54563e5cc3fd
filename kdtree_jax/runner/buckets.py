"""The few static sizes that an engine compiles programs for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.scheduler.image_rows import rows_needed
from pallas_kernels.attention.geometry import PAGE_SIZE

# What `auto` chooses from on a CPU, which pays for every node and compiles slowly.
CPU_BUDGETS = 0, 7
# Tokens in a prefill pass. On a GPU a pass of any size reads nearly every expert, so it takes that
# many to keep the card busy.
GPU_PREFILL_SIZES = 128, 512, 1280, 2048
CPU_PREFILL_SIZES = (128,)
LONG_PASS = 8192  # of one prompt, and only if no stream would have to wait for it
_LONG_TILES = pages_for(LONG_PASS)
# An image's tokens, below the largest: an icon, and screens of 1280 x 720 and 1920 x 1080.
IMAGE_SIZES = 256, 1280, 2816
# A larger round is bound by arithmetic, so doubling its trees cannot pay.
_MOST_USEFUL_NODES = 256
# Tensor cores take 8 tokens at a time, so plain rounds of 2 and 4 are not worth their programs.
_GPU_TOKEN_TILE = 8


def gpu_budgets(depth: int) -> tuple[int, ...]:
    """What `auto` chooses from. With the root, each fills the attention kernel's tiles. Only a
    drafter that looks far ahead has use for the largest."""
    return 0, 7, 15 if depth < 8 else 31


class Mode(IntEnum):
    """How a round chooses tokens. Each mode also serves the requests of those before it."""

    GREEDY = 0
    UNTRUNCATED = 1  # and temperatures, min-p and log-probabilities
    SAMPLED = 2  # and top-k and top-p, whose thresholds take eight all-reduces
    FULL = 3  # and edited logits, and the likeliest alternatives

    @classmethod
    def of(cls, params: SamplingParams) -> "Mode":
        if params.edits_logits or params.top_logprobs:
            return cls.FULL
        if params.temperature > 0 and (params.top_k > 1 or params.top_p < 1):
            return cls.SAMPLED
        return cls.UNTRUNCATED if params.temperature > 0 or params.logprobs else cls.GREEDY


# Only between GPUs do the thresholds cost enough to be worth more programs.
FEW_MODES = Mode.GREEDY, Mode.SAMPLED, Mode.FULL


class Batch(NamedTuple):
    """The rows of a round, and how they choose their tokens."""

    size: int
    mode: Mode


class RoundSize(NamedTuple):
    """All that a round's programs depend on, except the one that chooses tokens."""

    rows: int
    tree: TreeShape

    @property
    def nodes(self) -> int:
        return self.rows * (self.tree.budget + 1)


@dataclass(frozen=True)
class Buckets:
    shapes: tuple[TreeShape, ...]  # by rising budget; a fixed budget is a single one
    prefill_tiles: tuple[int, ...]  # in a pass, rising
    max_num_seqs: int
    # Of a layer's experts, the share that one token picks. 0 means that trees are not cut.
    expert_share: float = 0.0
    modes: tuple[Mode, ...] = FEW_MODES
    fast_all_reduce: tuple[RoundSize, ...] = ()  # the rounds that use XLA's own kernel, not NCCL
    token_tile: int = 1  # a plain round of several rows is padded to at least this many
    image_tokens: tuple[int, ...] = ()  # that the vision tower encodes at once, rising
    riders: RoundSize | None = None  # of every round that rides along in a prefill pass

    @classmethod
    def make(
        cls, shapes: set[TreeShape], *, context: int, max_num_seqs: int, on_gpu: bool, shards: int
    ) -> "Buckets":
        sizes = GPU_PREFILL_SIZES if on_gpu else CPU_PREFILL_SIZES
        most = max_num_seqs * pages_for(context)
        tiles = sorted({min(pages_for(size), most) for size in sizes})
        modes = tuple(Mode) if on_gpu and shards > 1 else FEW_MODES
        tile = _GPU_TOKEN_TILE if on_gpu else 1
        return cls(tuple(sorted(shapes)), tuple(tiles), max_num_seqs, modes=modes, token_tile=tile)

    def with_long_pass(self) -> "Buckets":
        return replace(self, prefill_tiles=(*self.prefill_tiles, _LONG_TILES))

    def with_riders(self) -> "Buckets":
        """Rounds ride along with the smallest tree, whose nodes cost little in a pass that reads
        every expert anyway. They may take a quarter of the largest pass."""
        tree = self.shapes[:2][-1]
        room = self.usual_tiles * PAGE_SIZE // 4
        sizes = [size for size in self.round_sizes if size.tree == tree and size.nodes <= room]
        return replace(self, riders=sizes[-1]) if sizes and self.max_num_seqs > 1 else self

    def with_images(self, most_tokens: int) -> "Buckets":
        largest = pages_for(most_tokens) * PAGE_SIZE
        return replace(self, image_tokens=(*(n for n in IMAGE_SIZES if n < largest), largest))

    @property
    def image_rows(self) -> int:
        """In the table of images' embeddings."""
        if not self.image_tokens:
            return 0
        return rows_needed(self.usual_tiles * PAGE_SIZE, self.image_tokens[-1])

    @property
    def batch_sizes(self) -> list[int]:
        return sorted({self.batch_for(rows) for rows in range(1, self.max_num_seqs + 1)})

    @property
    def round_sizes(self) -> list[RoundSize]:
        return sorted({size for rows in self.batch_sizes for size in self.round_sizes_for(rows)})

    @property
    def usual_tiles(self) -> int:
        """In the largest prefill pass besides the long one."""
        return max(tiles for tiles in self.prefill_tiles if tiles != _LONG_TILES)

    @property
    def long_tiles(self) -> int:
        """0 if there is no long pass."""
        return _LONG_TILES if _LONG_TILES in self.prefill_tiles else 0

    @property
    def tokens_a_pass(self) -> int:
        """The most that the target runs at once, outside the long pass."""
        return max(self.usual_tiles * PAGE_SIZE, *(size.nodes for size in self.round_sizes))

    def batch_for(self, rows: int) -> int:
        return min(1 << max(rows - 1, 0).bit_length(), self.max_num_seqs)

    def mode_for(self, requests: Iterable[SamplingParams]) -> Mode:
        least = max(map(Mode.of, requests))
        return next(mode for mode in self.modes if mode >= least)

    def round_sizes_for(self, rows: int) -> list[RoundSize]:
        """By rising budget. Plain decoding and the smallest tree are on offer at any width."""
        plain_rows = rows if rows == 1 else max(rows, min(self.token_tile, self.max_num_seqs))
        sizes = [RoundSize(rows if shape.budget else plain_rows, shape) for shape in self.shapes]
        return sizes[:2] + [size for size in sizes[2:] if size.nodes <= _MOST_USEFUL_NODES]

    @property
    def mixed_tiles(self) -> list[int]:
        """The sizes of pass that rounds ride along in. Empty seats would slow the short ones."""
        usual = [tiles for tiles in self.prefill_tiles if tiles != _LONG_TILES]
        return [] if self.riders is None else usual[-2:]

    def rides_along(self, streams: int, live_tiles: int) -> bool:
        return bool(self.rider_tiles(streams)) and self.tiles_for(live_tiles) in self.mixed_tiles

    def rider_tiles(self, streams: int) -> int:
        """What their round takes of a prefill pass; 0 if it cannot ride along."""
        if self.riders is None or streams > self.riders.rows:
            return 0
        return pages_for(streams * (self.riders.tree.budget + 1))

    def tiles_for(self, live: int) -> int:
        return next(tiles for tiles in self.prefill_tiles if tiles >= live)

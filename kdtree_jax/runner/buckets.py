"""The few static sizes that an engine compiles programs for."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.layers.cache import pages_for
from pallas_kernels.attention.geometry import PAGE_SIZE

# What `auto` chooses from on a CPU, which pays for every node and compiles slowly.
CPU_BUDGETS = 0, 7
# Tokens in a prefill pass. The largest is a step's budget, which bounds a stream's pause. On a GPU
# a pass of any size reads nearly every expert, so it takes that many to keep the card busy.
GPU_PREFILL_SIZES = 128, 512, 1024, 2048
CPU_PREFILL_SIZES = (128,)
# A larger round is bound by arithmetic, so doubling its trees cannot pay.
_MOST_USEFUL_NODES = 1024
# A wider batch's round hides its dispatches, and its masks are seldom all steady.
_MOST_ROWS_TO_HOLD_MASKS = 8


def gpu_budgets(depth: int) -> tuple[int, ...]:
    """What `auto` chooses from. With the root, each fills the attention kernel's tiles. Only a
    drafter that looks far ahead has use for the largest."""
    return 0, 7, 15 if depth < 8 else 31


class Rounds(NamedTuple):
    """In one step, which is one dispatch."""

    with_a_tree: int
    plain: int

    def at(self, budget: int) -> int:
        return self.with_a_tree if budget else self.plain


# Handing a GPU a program with a model's many arrays can take longer than running one round. Plain
# rounds are shorter, so it takes more of them to hide that.
GPU_ROUNDS = Rounds(with_a_tree=4, plain=8)
ONE_ROUND = Rounds(1, 1)


class Mode(IntEnum):
    """How a program chooses tokens. Each mode also serves the requests of those before it."""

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
    """Names the round programs that `auto` chooses among: one for each budget."""

    size: int
    mode: Mode
    masked: bool = False  # whether a row has a grammar


@dataclass(frozen=True)
class Buckets:
    shapes: tuple[TreeShape, ...]  # by rising budget; a fixed budget is a single one
    prefill_tiles: tuple[int, ...]  # in a pass, rising
    max_num_seqs: int
    rounds: Rounds = ONE_ROUND
    # Of a layer's experts, the share that one token picks. 0 means that trees are not cut.
    expert_share: float = 0.0
    modes: tuple[Mode, ...] = FEW_MODES

    @classmethod
    def make(
        cls, shapes: set[TreeShape], *, context: int, max_num_seqs: int, on_gpu: bool, shards: int
    ) -> "Buckets":
        sizes = GPU_PREFILL_SIZES if on_gpu else CPU_PREFILL_SIZES
        most = max_num_seqs * pages_for(context)
        tiles = sorted({min(pages_for(size), most) for size in sizes})
        rounds = GPU_ROUNDS if on_gpu else ONE_ROUND
        modes = tuple(Mode) if on_gpu and shards > 1 else FEW_MODES
        return cls(tuple(sorted(shapes)), tuple(tiles), max_num_seqs, rounds, modes=modes)

    @property
    def batch_sizes(self) -> list[int]:
        return sorted({self.batch_for(rows) for rows in range(1, self.max_num_seqs + 1)})

    @property
    def tokens_a_pass(self) -> int:
        """The most that the target ever runs at once."""
        nodes = (size * (self.shapes_for(size)[-1].budget + 1) for size in self.batch_sizes)
        return max(self.prefill_tiles[-1] * PAGE_SIZE, *nodes)

    @property
    def tokens_a_step(self) -> int:
        """The most that one step adds to a row."""
        return max(self.rounds.at(shape.budget) * shape.longest_path for shape in self.shapes)

    def batch_for(self, rows: int) -> int:
        return min(1 << max(rows - 1, 0).bit_length(), self.max_num_seqs)

    def mode_for(self, requests: Iterable[SamplingParams]) -> Mode:
        least = max(map(Mode.of, requests))
        return next(mode for mode in self.modes if mode >= least)

    def shapes_for(self, batch: int) -> tuple[TreeShape, ...]:
        """The smallest tree is always on offer."""
        larger = (s for s in self.shapes[2:] if batch * (s.budget + 1) <= _MOST_USEFUL_NODES)
        return *self.shapes[:2], *larger

    @property
    def masked_shape(self) -> TreeShape:
        """Rounds under a grammar have only the smallest tree, which keeps their programs few."""
        return self.shapes[:2][-1]

    def holds_masks(self, batch: Batch) -> bool:
        """Whether it also has a step of several rounds, for when its masks are steady."""
        several_rounds = self.rounds.at(self.masked_shape.budget) > 1
        return batch.masked and several_rounds and batch.size <= _MOST_ROWS_TO_HOLD_MASKS

    def tiles_for(self, live: int) -> int:
        return next(tiles for tiles in self.prefill_tiles if tiles >= live)

"""The few static sizes that an engine compiles programs for."""

from dataclasses import dataclass
from typing import NamedTuple

from kdtree_jax.decode.prefill import GPU_PREFILL_CHUNK, PREFILL_CHUNK
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.layers.cache import pages_for
from pallas_kernels.attention.geometry import PAGE_SIZE

# What `auto` chooses from. With the root, each fills the attention kernel's tiles. A CPU pays for
# every node and compiles slowly, so it gets one small tree.
GPU_BUDGETS = 0, 7, 15, 31
CPU_BUDGETS = 0, 7
# A larger pass is bound by arithmetic, so doubling its trees cannot pay.
_MOST_USEFUL_NODES = 1024
# Up to here, short chunks cost about as much as one long chunk that is mostly padding.
_SHORT_PROMPT = 4 * PREFILL_CHUNK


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


@dataclass(frozen=True)
class Buckets:
    shapes: tuple[TreeShape, ...]  # by rising budget; a fixed budget is a single one
    chunks: tuple[int, ...]  # of prefill, rising
    max_num_seqs: int
    rounds: Rounds = ONE_ROUND

    @classmethod
    def make(
        cls, shapes: set[TreeShape], *, context: int, max_num_seqs: int, on_gpu: bool
    ) -> "Buckets":
        chunks = [PREFILL_CHUNK]
        if on_gpu and context > _SHORT_PROMPT:
            chunks.append(min(GPU_PREFILL_CHUNK, pages_for(context) * PAGE_SIZE))
        rounds = GPU_ROUNDS if on_gpu else ONE_ROUND
        return cls(tuple(sorted(shapes)), tuple(chunks), max_num_seqs, rounds)

    @property
    def tokens_a_pass(self) -> int:
        """The most that the target ever runs at once."""
        batches = {self.batch_for(slot) for slot in range(self.max_num_seqs)}
        nodes = (batch * (self.shapes_for(batch)[-1].budget + 1) for batch in batches)
        return max(*self.chunks, *nodes)

    def batch_for(self, slot: int) -> int:
        return min(1 << slot.bit_length(), self.max_num_seqs)

    def shapes_for(self, batch: int) -> tuple[TreeShape, ...]:
        """The smallest tree is always on offer."""
        larger = (s for s in self.shapes[2:] if batch * (s.budget + 1) <= _MOST_USEFUL_NODES)
        return *self.shapes[:2], *larger

    def chunk_for(self, tokens_left: int) -> int:
        return self.chunks[-1 if tokens_left > _SHORT_PROMPT else 0]

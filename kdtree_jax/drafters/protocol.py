"""What the decode loop needs from a drafter."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.layers.cache import Cache, CacheLayout
from kdtree_jax.layers.sampler import Sampler
from kdtree_jax.targets.protocol import Target


class Proposal(NamedTuple):
    """The arguments of `build_tree`. Without `child_rows`, each position is one row."""

    log_probs: Float32[Array, "B rows K"]  # descending
    token_ids: Int32[Array, "B rows K"]
    child_rows: Int32[Array, "B rows K"] | None = None  # where each candidate's children are


class DrafterConfig(Protocol):
    @property
    def max_positions(self) -> int | None:
        """The longest context that it was made for, if it has a limit."""

    def split_sizes(self) -> dict[str, int]:
        """The sizes that the device count must divide, by name."""


class Drafter(Protocol):
    """An NNX module. Its methods see one shard."""

    @property
    def config(self) -> DrafterConfig: ...

    @property
    def depth(self) -> int:
        """D, the positions that one pass scores."""

    @property
    def tap_ids(self) -> tuple[int, ...]:
        """The target layers whose outputs it reads."""

    def cache_layout(self) -> CacheLayout: ...

    def kernel_backends(self) -> dict[str, str]: ...

    def context_kv(
        self, taps: Sequence[Float[Array, "B N hidden"]], positions: Int32[Array, "B N"]
    ) -> tuple[Float[Array, "B N width"], ...]:
        """Each layer's cache entries for tokens that the target has processed."""

    def propose(
        self,
        target: Target,
        cache: Cache,
        page_table: Int32[Array, "B P"],
        tokens: Int32[Array, "B max_model_len"],
        lengths: Int32[Array, "B"],
        topk: int,
        sampler: Sampler | None = None,
    ) -> Proposal:
        """Candidates for the D positions after `tokens[lengths]`.

        The target will draw with `sampler`, or greedily if that is None.
        """

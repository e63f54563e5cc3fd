"""What all steps share. A step is one program: its fields are static, and name that program."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int32, UInt

from kdtree_jax.decode.round import Verified
from kdtree_jax.decode.state import LogitEdits, Rows
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.cache import NO_PAGE, Cache, pages_for
from kdtree_jax.layers.sampler import Choice, Sampler
from kdtree_jax.runner.buckets import Mode
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.sharding import REPLICATED
from pallas_kernels import Tree

_NOT_GIVEN: Any = None


class State(NamedTuple):
    """The device's arrays, besides the weights. A step sees only the parts that it names."""

    target_cache: Cache = ()
    drafter_cache: Cache = ()
    slots: Rows = _NOT_GIVEN  # a row for each slot, without its settings and page table
    settings: tuple[Sampler, LogitEdits] = _NOT_GIVEN  # likewise by slot
    prefilled: Float[Array, "tiles 64 hidden"] = _NOT_GIVEN  # the last prefill pass's final states
    image_table: Float[Array, "rows hidden"] = _NOT_GIVEN  # embeddings from the vision tower
    block: UInt[Array, "shards words"] = _NOT_GIVEN  # pages that have come back from the host

    # What one step of a round hands to the next. Each size of round has its own.
    tree: Tree = _NOT_GIVEN
    verified: Verified = _NOT_GIVEN
    choice: Choice = _NOT_GIVEN

    @property
    def caches(self) -> Caches:
        return Caches(self.target_cache, self.drafter_cache)

    def with_caches(self, caches: Caches) -> "State":
        return self._replace(target_cache=caches.target, drafter_cache=caches.drafter)


class Needs(Enum):
    """The weights that a step is given. Each array adds a microsecond to its dispatch, and Kimi's
    layers have over a thousand."""

    HEAD = auto()  # the target without its layers and its vision tower
    DRAFTER = auto()  # that, and the drafter
    LAYERS = auto()  # that, and the layers
    VISION = auto()  # the head, and the vision tower


@dataclass(frozen=True)
class Limits:
    """What the shapes of the steps' inputs depend on."""

    slots: int
    max_model_len: int
    vocab_size: int
    stop_token_ids: tuple[int, ...]  # the model's own
    takes_images: bool = False

    def page_table(self, sequences: list[Sequence], rows: int) -> Int32[Any, "rows P"]:
        table = np.full((rows, pages_for(self.max_model_len)), NO_PAGE, np.int32)
        for row, sequence in enumerate(sequences):
            same = row and sequence is sequences[row - 1]  # copying is faster than converting
            pages = table[row - 1] if same else sequence.pages
            table[row, : len(pages)] = pages
        return table


class Step:
    """A slot or page that is out of range is padding: it reads as idle, and is never written."""

    needs: ClassVar[Needs]
    reads: ClassVar[tuple[str, ...]] = ()  # parts of the state
    writes: ClassVar[tuple[str, ...]] = ()  # parts that it also updates, in place
    report_spec: ClassVar[PartitionSpec] = REPLICATED

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        """Numpy inputs that are all padding. The program is compiled for their shapes."""
        raise NotImplementedError

    def __call__(self, weights: Weights, state: State, inputs: Any) -> tuple[State, Any]:
        """Returns the new state, and what the host is to read."""
        raise NotImplementedError


def with_settings(rows: Rows, settings: tuple[Sampler, LogitEdits], mode: Mode) -> Rows:
    """Leaves out the settings that `mode` does not serve, so that their code is not compiled."""
    sampler, edits = settings
    if mode < Mode.SAMPLED:
        sampler = sampler._replace(top_p=None)
    return rows._replace(
        sampler=sampler if mode > Mode.GREEDY else None, edits=edits if mode == Mode.FULL else None
    )


def scatter[T](by_slot: T, slots: Int32[Array, "B"], by_row: T) -> T:
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), by_slot, by_row)


def host_array(values: Any, dtype: Any = np.int32) -> Any:
    """A numpy array, for a field whose type names the device's."""
    return np.array(values, dtype)

"""What the scheduler tells the model runner to do in one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kdtree_jax.scheduler.sequence import Sequence


class Tile(NamedTuple):
    """One page for the prefill pass to compute."""

    sequence: Sequence
    page: int  # counted within the sequence


class Start(NamedTuple):
    """A sequence whose prefill ends in this pass, and which gets its next token from that."""

    sequence: Sequence
    tile: int  # where in the pass its last page is. If that is another's tile, the page is copied


@dataclass
class StepPlan:
    tiles: list[Tile] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    decodes: list[Sequence] = field(default_factory=list)

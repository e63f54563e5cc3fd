"""How much one prefill pass may compute.

Every stream pauses for a pass, so its time is bounded while any runs. Otherwise a pass may be far
longer, which reads the experts and expands a prompt's context less often.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from kdtree_jax.scheduler.plan import Tile
from kdtree_jax.scheduler.sequence import Sequence

# Microseconds on an H200, for Kimi's share of eight. All hosts must make the same plan, so these
# are fixed, and only their ratios matter on another card or model.
_MOST_TIME = 78_000  # besides reading the weights, which any pass does
_A_TILE = 1500  # without attention
# For each page of context:
_ABSORBED = 9.5  # a tile attends to it
_EXPANSION = 10.5  # it is expanded
_EXPANDED = 2.1  # a tile attends to it after that

LEAST_FILL = 0.75  # padding costs time too, so an emptier long pass loses to several short ones


@dataclass(frozen=True)
class PassBudget:
    tiles: int
    long_tiles: int = 0  # of the long pass, if there is one
    expands: bool = False  # whether a pass expands its longest prompt's keys and values
    rider_tiles: Callable[[int], int] = lambda _: 0  # that a round of so many streams takes
    timed: bool = False  # whether a stream waits for the pass
    is_long: bool = False

    def for_step(self, prefilling: list[Sequence], streams: int) -> "PassBudget":
        if streams:
            return replace(self, tiles=self.tiles - self.rider_tiles(streams), timed=True)
        # A long pass holds one prompt, so a short one could not overtake in it.
        is_long = bool(prefilling) and all(map(self._fills_a_long_pass, prefilling))
        return replace(self, is_long=is_long)

    def allows(self, tiles: list[Tile], share: float) -> bool:
        """Whether the last may join the others, in this share of a usual pass."""
        if len(tiles) == 1:
            return True
        if self.is_long:  # the table of images' embeddings is sized for a usual pass
            sequence, page = tiles[-1]
            fits = sequence is tiles[0].sequence and not sequence.page_images(page)
            return fits and len(tiles) <= self.long_tiles
        in_time = not self.timed or self._time(tiles) <= share * _MOST_TIME
        return in_time and len(tiles) <= share * self.tiles

    def _fills_a_long_pass(self, sequence: Sequence) -> bool:
        pages = range(len(sequence.pages), sequence.last_page + 1)[: self.long_tiles]
        is_full = len(pages) > LEAST_FILL * self.long_tiles
        return is_full and not any(map(sequence.page_images, pages))

    def _time(self, tiles: list[Tile]) -> float:
        pages_read = Counter[Sequence]()
        for sequence, page in tiles:
            pages_read[sequence] += page
        time = _A_TILE * len(tiles) + _ABSORBED * pages_read.total()
        if self.expands:
            longest, pages = max(tiles, key=lambda tile: tile.page)
            time -= max((_ABSORBED - _EXPANDED) * pages_read[longest] - _EXPANSION * pages, 0)
        return time

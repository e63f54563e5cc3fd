"""Drives a model runner with no scheduler and no engine thread, and reads nothing on the host."""

from collections.abc import Iterable, Iterator
from itertools import batched, cycle, islice

from kdtree_jax.engine.request import Request
from kdtree_jax.runner.buckets import Buckets, Mode
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence


def seated(runner: ModelRunner, requests: Iterable[Request]) -> list[Sequence]:
    """Each gets a slot and all the pages that it can need. With too few pages, they share."""
    pages = cycle(range(runner.pages))
    sequences = []
    for slot, request in enumerate(requests):
        sequence = Sequence.of(0, slot, *request[:2], runner.limits.max_model_len)
        sequence.slot = slot
        sequence.pages = list(islice(pages, sequence.pages_lacking(sequence.tokens_left)))
        sequences.append(sequence)
    return sequences


def prefill(runner: ModelRunner, sequences: list[Sequence], mode: Mode) -> None:
    for one_pass in passes(runner.buckets, sequences):
        runner.prefill(list(one_pass))
        for index, tile in enumerate(one_pass):
            if tile.page == tile.sequence.last_page:
                runner.start(Start(tile.sequence, index), tile, mode)


def passes(buckets: Buckets, sequences: list[Sequence]) -> Iterator[tuple[Tile, ...]]:
    """Each prompt takes the long passes that it fills. The rest of them all share usual ones."""
    rest: list[Tile] = []
    for sequence in sequences:
        tiles = [Tile(sequence, page) for page in range(sequence.last_page + 1)]
        while 0 < buckets.long_tiles <= len(tiles):
            yield tuple(tiles[: buckets.long_tiles])
            del tiles[: buckets.long_tiles]
        rest += tiles
    yield from batched(rest, buckets.usual_tiles)

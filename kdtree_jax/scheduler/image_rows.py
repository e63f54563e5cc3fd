"""Which rows of the device's table hold which images' embeddings.

The tower encodes a whole image at once, and prefill may take several passes to read it. An
image's last rows are also needed again by the next turn, if they share their page with the end of
a prompt. So rows are kept in chunks, counted from the image's end, and the last stays longest.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.scheduler.plan import Tile
from kdtree_jax.scheduler.sequence import Sequence
from pallas_kernels.attention.geometry import PAGE_SIZE

NO_ROW = -1


class Encode(NamedTuple):
    """An image that the tower must encode before a pass."""

    sequence: Sequence
    image: PromptImage
    rows: Int32[np.ndarray, "tokens"]  # where each of its embeddings goes, or NO_ROW


class _Chunk(NamedTuple):
    salt: str | None  # as with pages, only requests with the same salt share rows
    digest: str
    from_end: int  # 0 has the image's last tokens

    def tokens(self, image: PromptImage) -> range:
        end = image.tokens - self.from_end * PAGE_SIZE
        return range(max(end - PAGE_SIZE, 0), end)


class _Need(NamedTuple):
    """The part of an image that lies in one page."""

    sequence: Sequence
    image: PromptImage
    tokens: range  # counted within the image
    chunks: list[_Chunk]  # that hold those, in their order


def rows_needed(pass_tokens: int, image_tokens: int) -> int:
    """The table's size, for the largest pass and the largest image.

    Chunks are not aligned with pages, so a page keeps up to three pages' worth of rows in use. A
    whole image must fit beside those. A second lets two prompts each be in the middle of one.
    """
    return 3 * pass_tokens + 2 * image_tokens


class ImageRows:
    """As with pages, a row counts as written once it is planned."""

    def __init__(self, size: int) -> None:
        self._free = list(range(size))
        self._chunks = OrderedDict[_Chunk, list[int]]()  # the next to go comes first

    def missing(self, tile: Tile) -> list[PromptImage]:
        """The images that must be encoded before this page can be computed."""
        return [need.image for need in _needs(tile) if not self._has(need)]

    def plan(self, tiles: list[Tile]) -> tuple[list[Encode], Int32[np.ndarray, "tiles 64"]]:
        """What to encode, in order, and then the row of each token of the pass, or NO_ROW."""
        needs = [(index, need) for index, tile in enumerate(tiles) for need in _needs(tile)]
        in_use = {chunk for _, need in needs for chunk in need.chunks}
        encodes = []
        table = np.full((len(tiles), PAGE_SIZE), NO_ROW, np.int32)
        for index, need in needs:
            if not self._has(need):
                encodes.append(self._make_room(need, in_use))
            rows = [row for chunk in need.chunks for row in self._chunks[chunk]]
            skipped = need.tokens.start - need.chunks[0].tokens(need.image).start
            column = (need.image.start + need.tokens.start) % PAGE_SIZE
            count = len(need.tokens)
            table[index, column : column + count] = rows[skipped : skipped + count]
        # Chunks that prefill has passed are evicted first, except for an image's last.
        for _, need in needs:
            for chunk in need.chunks:
                is_spent = chunk.from_end and chunk.tokens(need.image).stop <= need.tokens.stop
                self._chunks.move_to_end(chunk, last=not is_spent)
        return encodes, table

    def clear(self) -> None:
        while self._chunks:
            self._free += self._chunks.popitem()[1]

    def _has(self, need: _Need) -> bool:
        return all(chunk in self._chunks for chunk in need.chunks)

    def _make_room(self, need: _Need, in_use: set[_Chunk]) -> Encode:
        """For the rest of the image, from the needed tokens on."""
        rows = np.full(need.image.tokens, NO_ROW, np.int32)
        first = need.chunks[0]
        for chunk in (first._replace(from_end=each) for each in range(first.from_end, -1, -1)):
            if chunk not in self._chunks:
                tokens = chunk.tokens(need.image)
                while len(self._free) < len(tokens):
                    oldest = next(each for each in self._chunks if each not in in_use)
                    self._free += self._chunks.pop(oldest)
                self._chunks[chunk] = [self._free.pop() for _ in tokens]
                rows[tokens.start : tokens.stop] = self._chunks[chunk]
            self._chunks.move_to_end(chunk)
        return Encode(need.sequence, need.image, rows)


def _needs(tile: Tile) -> Iterator[_Need]:
    sequence, page = tile
    for image in sequence.page_images(page):
        start = page * PAGE_SIZE - image.start
        tokens = range(max(start, 0), min(start + PAGE_SIZE, image.tokens))
        first, last = ((image.tokens - 1 - each) // PAGE_SIZE for each in (tokens[0], tokens[-1]))
        salt = sequence.params.cache_salt
        chunks = [_Chunk(salt, image.digest, index) for index in range(first, last - 1, -1)]
        yield _Need(sequence, image, tokens, chunks)

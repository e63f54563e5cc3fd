"""Evicted pages that are kept in host memory, and the copies that take them there and back.

They travel and stay in blocks, since a copy of one page would be too small to be fast. A copy
never holds a page of the pool: a block is gathered before its pages get new owners, and pages are
allocated for a block only once it is back on the device. So aborts and preemptions need no care.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any


@dataclass(eq=False)
class Block:
    places: dict[bytes, int]  # of its pages, by their hashes
    contents: Any = None  # in host memory. The engine sets it, and it is freed with the block


@dataclass(eq=False)
class Fetch:
    """A block on its way back to the device."""

    block: Block
    contents: Any = None  # on the device. The engine sets it
    pages: dict[int, int] = field(default_factory=dict)  # that it is to fill, by place


@dataclass
class Copies:
    """What a step does before it computes, in this order: a page may be saved and then refilled."""

    saves: dict[Block, list[int]] = field(default_factory=dict)  # from these pages
    fetches: list[Fetch] = field(default_factory=list)
    loads: list[Fetch] = field(default_factory=list)


class HostPages:
    """Keeps up to `size` blocks, and drops the one whose pages left the device longest ago."""

    def __init__(self, size: int, *, block_pages: int, most_fetches: int) -> None:
        self.size = size
        self.on_their_way: list[Fetch] = []  # oldest first
        self._block_pages = block_pages
        self._most_fetches = most_fetches
        self._blocks = OrderedDict[Block, None]()  # the next to go comes first
        self._block_of: dict[bytes, Block] = {}
        self._arrived: dict[Block, Fetch] = {}
        self._copies = Copies()

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._block_of

    @property
    def usage(self) -> float:
        return len(self._blocks) / self.size

    def keep(self, evictable: Iterator[tuple[bytes, int]]) -> None:
        """Takes the first of these hashes and pages, which is about to be evicted. If the host
        lacks it, those that are next to go fill up its block."""
        page_hash, first = next(evictable)
        if page_hash in self:
            self._blocks.move_to_end(self._block_of[page_hash])
            return
        unsaved = ((each, page) for each, page in evictable if each not in self)
        pages = {page_hash: first} | dict(islice(unsaved, self._block_pages - 1))
        if len(self._blocks) == self.size:
            for dropped in self._blocks.popitem(last=False)[0].places:
                del self._block_of[dropped]
        block = Block({each: place for place, each in enumerate(pages)})
        self._blocks[block] = None
        self._block_of.update(dict.fromkeys(pages, block))
        self._copies.saves[block] = list(pages.values())

    def fetch(self, page_hashes: Iterable[bytes]) -> None:
        """Sends for the blocks of these pages, for as long as the device has room for them."""
        asked_for = {fetch.block for fetch in self.on_their_way}
        for page_hash in page_hashes:
            if len(asked_for) == self._most_fetches or page_hash not in self:
                return
            if (block := self._block_of[page_hash]) not in asked_for:
                asked_for.add(block)
                self.on_their_way.append(Fetch(block))
                self._copies.fetches.append(self.on_their_way[-1])

    def arrive(self, count: int) -> None:
        """The oldest so many fetches have ended. Their pages can be loaded in the next step."""
        self._arrived = {fetch.block: fetch for fetch in self.on_their_way[:count]}
        del self.on_their_way[:count]

    def arrived_with(self, page_hash: bytes) -> Fetch | None:
        return self._arrived.get(self._block_of[page_hash])

    def end_step(self) -> Copies:
        copies, self._copies = self._copies, Copies()
        copies.loads = [fetch for fetch in self._arrived.values() if fetch.pages]
        self._arrived = {}
        return copies

    def clear(self) -> None:
        self._blocks.clear()
        self._block_of.clear()
        self.on_their_way.clear()
        self.end_step()

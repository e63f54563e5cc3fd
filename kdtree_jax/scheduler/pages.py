"""The pool of cache pages, counted by reference."""

from collections import OrderedDict
from collections.abc import Iterable

from kdtree_jax.scheduler.host_pages import HostPages
from kdtree_jax.scheduler.prefix_cache import PrefixCache


class PagePool:
    """A page is empty, in use, or unused but still in the prefix cache until it is needed."""

    def __init__(self, size: int, host: HostPages | None = None) -> None:
        self.size = size
        self.host = host  # where evicted pages go
        self.prefix_cache = PrefixCache()
        self._references = [0] * size
        self._empty = list(reversed(range(size)))
        self._evictable = OrderedDict[int, None]()  # the next to go comes first

    @property
    def free(self) -> int:
        """How many pages `allocate` can give."""
        return len(self._empty) + len(self._evictable)

    def in_use(self, page: int) -> bool:
        return self._references[page] > 0

    def allocate(self) -> int:
        if not self._empty:
            if self.host is not None:
                self.host.keep((self.prefix_cache.hash_of(page), page) for page in self._evictable)
            self._evict()
        page = self._empty.pop()
        self._references[page] = 1
        return page

    def share(self, page: int) -> None:
        """Takes a reference to a page that the prefix cache found."""
        self._evictable.pop(page, None)
        self._references[page] += 1

    def fetch(self, page_hashes: Iterable[bytes]) -> None:
        """Sends for those of a sequence's next pages that only the host has."""
        if self.host is not None:
            self.host.fetch(each for each in page_hashes if self.prefix_cache.find(each) is None)

    def load(self, page_hash: bytes) -> bool:
        """Puts a page from the host into the prefix cache, if its block has arrived."""
        if self.host is None or (fetch := self.host.arrived_with(page_hash)) is None:
            return False
        page = fetch.pages[fetch.block.places[page_hash]] = self.allocate()
        self.prefix_cache.add(page_hash, page)
        self.release([page])
        return True

    def release(self, pages: list[int]) -> None:
        """A sequence's last pages are evicted first, as they are useless without those before."""
        for page in reversed(pages):
            self._references[page] -= 1
            if self.in_use(page):
                continue
            if page in self.prefix_cache:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def evict_unused(self) -> None:
        """For good: the host forgets its pages too."""
        while self._evictable:
            self._evict()
        if self.host is not None:
            self.host.clear()

    def _evict(self) -> None:
        page, _ = self._evictable.popitem(last=False)
        self.prefix_cache.remove(page)
        self._empty.append(page)

"""The pool of cache pages, counted by reference."""

from collections import OrderedDict

from kdtree_jax.scheduler.prefix_cache import PrefixCache


class PagePool:
    """A page is empty, in use, or unused but still in the prefix cache until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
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
            self._evict()
        page = self._empty.pop()
        self._references[page] = 1
        return page

    def share(self, page: int) -> None:
        """Takes a reference to a page that the prefix cache found."""
        self._evictable.pop(page, None)
        self._references[page] += 1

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
        while self._evictable:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._evictable.popitem(last=False)
        self.prefix_cache.remove(page)
        self._empty.append(page)

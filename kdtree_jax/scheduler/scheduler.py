"""Gives slots and pages to sequences, and plans each step. It has no clock and no device.

The device runs steps in the order of their plans. So a page counts as written once it is planned,
and may get a new owner while a step that uses it is still on its way.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from operator import attrgetter

from kdtree_jax.scheduler.host_pages import HostPages
from kdtree_jax.scheduler.pages import PagePool
from kdtree_jax.scheduler.pass_budget import PassBudget
from kdtree_jax.scheduler.plan import Start, StepPlan, Tile
from kdtree_jax.scheduler.sequence import Sequence
from pallas_kernels.attention.geometry import PAGE_SIZE


class Scheduler:
    """The free pages always cover every running sequence's prefill and its next round.

    Args:
        round_tokens: the most that one round adds to a sequence.
        lookahead: the most that the steps in flight and the next one add.
        has_pixels: says whether the images in a page are at hand, so that it can be computed.
        host: keeps evicted pages. Its copies must be sent before each plan's steps.
    """

    def __init__(
        self,
        *,
        slots: int,
        pages: int,
        budget: PassBudget,
        round_tokens: int,
        lookahead: int,
        has_pixels: Callable[[Tile], bool] = lambda _: True,
        host: HostPages | None = None,
    ) -> None:
        self.pool = PagePool(pages, host)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[int, deque[Sequence]] = {}  # by caller, oldest first
        self._free_slots = list(reversed(range(slots)))
        self._budget = budget
        self._round_tokens = round_tokens
        self._lookahead = lookahead
        self._has_pixels = has_pixels
        self._arrivals = count()

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.setdefault(sequence.caller, deque()).append(sequence)

    def extend(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Records a pass's output, and caches the pages that it filled. The newest token is not
        in a page yet."""
        sequence.passes_in_flight -= 1
        sequence.token_ids += token_ids
        self._publish(sequence, (len(sequence.token_ids) - 1) // PAGE_SIZE)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self._leave_queue(sequence)
        else:
            self._release(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def schedule(self) -> StepPlan:
        while self._spare_pages() < 0:
            self._preempt(self.running[-1])
        self._admit()
        plan = StepPlan()
        self._plan_prefill(plan)
        self._plan_decode(plan)
        return plan

    def _spare_pages(self) -> int:
        owed = sum(sequence.pages_lacking(self._round_tokens) for sequence in self.running)
        return self.pool.free - owed

    def _admit(self) -> None:
        """The caller with the fewest running goes next. Nobody overtakes it, so none starves."""
        held = Counter(sequence.caller for sequence in self.running)
        while self.waiting:
            caller = min(self.waiting, key=lambda c: (held[c], self.waiting[c][0].arrival))
            sequence = self.waiting[caller][0]
            if self._free_slots and self._pages_to_admit(sequence) <= self._spare_pages():
                self._leave_queue(sequence)
                sequence.slot = self._free_slots.pop()
                insort(self.running, sequence, key=attrgetter("arrival"))
                self._take_cached_pages(sequence)
                held[caller] += 1
                continue
            # A caller with two more than this one makes room. With one more, they would only swap.
            victim = max(self.running, key=lambda each: (held[each.caller], each.arrival))
            if held[victim.caller] < held[caller] + 2:
                return
            self._preempt(victim)
            held[victim.caller] -= 1

    def _pages_to_admit(self, sequence: Sequence) -> int:
        shared = sum(map(self.pool.in_use, self._cached_pages(sequence)))
        return sequence.pages_lacking(self._round_tokens) - shared

    def _plan_prefill(self, plan: StepPlan) -> None:
        """Half of the budget goes to the oldest prompt, and the rest to the shortest ones."""
        last_tiles: dict[bytes, int] = {}
        prefilling = [sequence for sequence in self.running if not sequence.decoding]
        if not prefilling:
            return
        computing = [each for each in prefilling if not self._is_on_host(each, len(each.pages))]
        budget = self._budget.for_step(computing, streams=len(self._streams()))
        self._prefill(prefilling[0], plan, partial(budget.allows, share=0.5), last_tiles)
        for sequence in sorted(prefilling, key=lambda each: each.last_page - len(each.pages)):
            self._prefill(sequence, plan, partial(budget.allows, share=1), last_tiles)

    def _prefill(
        self,
        sequence: Sequence,
        plan: StepPlan,
        allows: Callable[[list[Tile]], bool],
        last_tiles: dict[bytes, int],
    ) -> None:
        """Looks for each page just before computing it, so a shared prefix is computed once.

        `last_tiles` has the prompts that end in this pass, by hash. An equal one needs no tile.
        """
        while not sequence.decoding:
            self._take_cached_pages(sequence)
            page = len(sequence.pages)
            if self._is_on_host(sequence, page):
                if self.pool.load(sequence.page_hash(page)):
                    continue
                return self.pool.fetch(map(sequence.page_hash, range(page, sequence.last_page)))
            last = page == sequence.last_page
            may_share = last and not sequence.tokens_to_score(page)
            tile = last_tiles.get(sequence.page_hash(page)) if may_share else None
            new = Tile(sequence, page)
            if tile is not None:
                self._count_cached(sequence, len(sequence.page_tokens(page)))
            elif allows([*plan.tiles, new]) and self._has_pixels(new):
                tile = len(plan.tiles)
                plan.tiles.append(new)
            else:
                return
            sequence.pages.append(self.pool.allocate())
            self._publish(sequence, min(page + 1, len(sequence.token_ids) // PAGE_SIZE))
            if last:
                last_tiles[sequence.page_hash(page)] = tile
                plan.starts.append(Start(sequence, tile))
                sequence.decoding = True
                sequence.passes_in_flight = 1

    def _plan_decode(self, plan: StepPlan) -> None:
        """Grants pages for the steps in flight too, if there are enough for all. Otherwise a row
        that runs ahead of its pages waits on the device until the host has caught up."""
        plan.decodes = self._streams()
        for sequence in plan.decodes:
            self._grant(sequence, sequence.pages_lacking(self._round_tokens))
        wanted = [sequence.pages_lacking(self._lookahead) for sequence in plan.decodes]
        if any(wanted) and sum(wanted) <= self._spare_pages():
            for sequence, pages in zip(plan.decodes, wanted, strict=True):
                self._grant(sequence, pages)

    def _streams(self) -> list[Sequence]:
        """The sequences that are past their prefill, and may outlast their passes in flight."""
        return [s for s in self.running if s.decoding and s.passes_in_flight < s.tokens_left]

    def _grant(self, sequence: Sequence, pages: int) -> None:
        for _ in range(pages):
            sequence.pages.append(self.pool.allocate())

    def _cached_pages(self, sequence: Sequence) -> Iterator[int]:
        """The run of pages in the prefix cache that follows those which it has."""
        for index in range(len(sequence.pages), sequence.last_page):
            page = self.pool.prefix_cache.find(sequence.page_hash(index))
            if page is None or sequence.tokens_to_score(index):
                return
            yield page

    def _is_on_host(self, sequence: Sequence, page: int) -> bool:
        """Whether it can come from there, and need not be computed."""
        if self.pool.host is None or page == sequence.last_page or sequence.tokens_to_score(page):
            return False
        return sequence.page_hash(page) in self.pool.host

    def _take_cached_pages(self, sequence: Sequence) -> None:
        for page in self._cached_pages(sequence):
            self.pool.share(page)
            sequence.pages.append(page)
            sequence.published_pages += 1
            self._count_cached(sequence, PAGE_SIZE)

    def _count_cached(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.preemptions:  # after one, it mostly finds what it computed itself
            sequence.cached_tokens += tokens

    def _publish(self, sequence: Sequence, full_pages: int) -> None:
        for index in range(sequence.published_pages, full_pages):
            self.pool.prefix_cache.add(sequence.page_hash(index), sequence.pages[index])
            sequence.published_pages += 1

    def _preempt(self, sequence: Sequence) -> None:
        """It resumes with its output so far as part of its prompt."""
        self._release(sequence)
        sequence.preemptions += 1
        self.waiting.setdefault(sequence.caller, deque()).appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_slots.append(sequence.held_slot)
        self.pool.release(sequence.pages)
        sequence.slot = None
        sequence.pages = []
        sequence.published_pages = sequence.passes_in_flight = 0
        sequence.decoding = False

    def _leave_queue(self, sequence: Sequence) -> None:
        queue = self.waiting[sequence.caller]
        queue.remove(sequence)
        if not queue:
            del self.waiting[sequence.caller]

"""The scheduler alone, with a pretend device whose pages hold what they were computed from."""

import random
import weakref
import zlib
from collections import Counter, deque

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.scheduler.host_pages import HostPages
from kdtree_jax.scheduler.pass_budget import PassBudget
from kdtree_jax.scheduler.scheduler import Scheduler
from kdtree_jax.scheduler.sequence import Sequence

PAGE, CONTEXT, ROUND = 64, 400, 8


def scheduler_of(slots=4, pages=20, tiles=4, host=None):
    rounds = {"round_tokens": ROUND, "lookahead": 4 * ROUND}
    return Scheduler(slots=slots, pages=pages, budget=PassBudget(tiles), host=host, **rounds)


def sequence_of(prompt, max_tokens=1, caller=0, salt=None):
    params = SamplingParams(max_tokens=max_tokens, cache_salt=salt)
    return Sequence.of(caller, 0, prompt, params, CONTEXT)


def entry(previous, token):
    """Like a cache entry, it depends on its token and on all before it."""
    return zlib.crc32(bytes([token]), previous)


def solo(sequence):
    tokens = sequence.token_ids[: sequence.prompt_length]
    while len(tokens) < sequence.max_length:
        tokens.append(zlib.crc32(bytes(tokens)) % 3)
    return tokens


class Device:
    """Runs a plan at once. The host learns the results a step later, as it really does."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng = scheduler, rng
        self.pages = [[None] * PAGE for _ in range(scheduler.pool.size)]
        self.slots, self.unread = {}, deque()
        self.blocks, self.copied = weakref.WeakSet(), Counter()

    def context(self, sequence, tokens):
        """Attention reads every entry, so each must be this sequence's own."""
        expected = 0
        for position, token in enumerate(tokens):
            expected = entry(expected, token)
            assert self.pages[sequence.pages[position // PAGE]][position % PAGE] == expected
        return expected

    def write(self, sequence, start, tokens, previous):
        for position, token in enumerate(tokens, start):
            previous = entry(previous, token)
            self.pages[sequence.pages[position // PAGE]][position % PAGE] = previous
        return previous

    def run(self, plan):
        results = []
        targets = [sequence.pages[page] for sequence, page in plan.tiles]
        assert len(set(targets)) == len(targets)
        for sequence, page in plan.tiles:
            before = self.context(sequence, sequence.token_ids[: page * PAGE])
            self.write(sequence, page * PAGE, sequence.page_tokens(page), before)
        for sequence, tile in plan.starts:
            self.pages[sequence.pages[sequence.last_page]] = list(self.pages[targets[tile]])
            token = self.context(sequence, sequence.token_ids) % 3
            self.slots[sequence.slot] = [*sequence.token_ids, token]
            results.append((sequence, sequence.preemptions, [token]))
        for sequence in plan.decodes:
            sequence.passes_in_flight += 1
            results.append((sequence, sequence.preemptions, self.round(sequence)))
        self.unread.append(results)

    def round(self, sequence):
        tokens = self.slots[sequence.slot]
        known, room = len(tokens), sequence.max_length - len(tokens)
        if known - 1 + min(ROUND, room) > len(sequence.pages) * PAGE:
            return []  # it waits for a page
        previous = self.context(sequence, tokens[:-1])
        for _ in range(min(self.rng.randint(1, ROUND), room)):
            page = sequence.pages[(len(tokens) - 1) // PAGE]
            assert self.scheduler.pool._references[page] == 1
            assert page not in self.scheduler.pool.prefix_cache
            previous = self.write(sequence, len(tokens) - 1, tokens[-1:], previous)
            tokens.append(previous % 3)
        return tokens[known:]

    def plan_and_copy(self, host):
        """A fetch takes any number of steps, and has no contents until it has arrived."""
        arrived = host.on_their_way[: self.rng.choice([0, 0, 1, 9])]
        for fetch in arrived:
            fetch.contents = fetch.block.contents
        host.arrive(len(arrived))
        plan, copies = self.scheduler.schedule(), host.end_step()
        for block, pages in copies.saves.items():
            block.contents = [list(self.pages[page]) for page in pages]
            self.blocks.add(block)
        for fetch in copies.loads:
            for place, page in fetch.pages.items():
                self.pages[page] = list(fetch.contents[place])
        self.copied.update({kind: len(each) for kind, each in vars(copies).items()})
        return plan

    def step(self):
        """Returns the sequences that finished."""
        host, finished = self.scheduler.pool.host, []
        plan = self.scheduler.schedule() if host is None else self.plan_and_copy(host)
        self.run(plan)
        while len(self.unread) > bool(plan.tiles or plan.decodes):
            for sequence, preemptions, tokens in self.unread.popleft():
                if sequence.slot is not None and sequence.preemptions == preemptions:
                    sequence.passes_in_flight -= 1
                    self.scheduler.extend(sequence, tokens)
                    if not sequence.tokens_left:
                        self.scheduler.remove(sequence)
                        finished.append(sequence)
        return finished

    def finish(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        for _ in range(2000):
            self.step()
        assert self.scheduler.idle


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("offloading", [False, True])
def test_random_traffic_leaks_nothing_corrupts_nothing_and_starves_nobody(seed, offloading):
    rng = random.Random(seed)
    sizes = rng.randint(2, 6), rng.randint(7, 12), rng.randint(1, 6)
    most_fetches = 1 + seed % 2 * 2
    host = HostPages([1, 4, 30][seed % 3], block_pages=1 + seed // 3, most_fetches=most_fetches)
    scheduler = scheduler_of(*sizes, host if offloading else None)
    device, seen, live = Device(scheduler, rng), Counter(), {}
    texts = [rng.choices(range(3), k=CONTEXT) for _ in range(2)]
    for step in range(100_000):
        # Traffic never pauses, so a sequence that others can overtake would never end.
        while step < 1200 and len(live) < 8:
            prompt = rng.choice(texts)[: rng.choice([1, 63, 64, 65, 128, rng.randint(1, 390)])]
            prompt = (prompt + rng.choices(range(3), k=rng.choice([0, 0, 5])))[: CONTEXT - 1]
            limit, caller = rng.choice([1, 20, 100, CONTEXT]), rng.choice([0, 0, 1, step + 2])
            for _ in range(rng.choice([1, 1, 3])):
                sequence = sequence_of(prompt, limit, caller, salt=rng.choice([None, None, "a"]))
                scheduler.add(sequence)
                live[sequence] = step
        if live and rng.random() < 0.03:
            scheduler.remove(aborted := rng.choice(list(live)))
            del live[aborted]
            seen["aborts"] += 1
        for sequence in device.step():
            assert sequence.token_ids == solo(sequence)
            texts[rng.randrange(2)] = (sequence.token_ids + texts[0])[:CONTEXT]  # a next turn
            seen.update(hits=sequence.cached_tokens, preemptions=sequence.preemptions)
            del live[sequence]
        assert all(step - arrival < 800 for arrival in live.values())
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert scheduler.pool._references == [held[page] for page in range(scheduler.pool.size)]
        assert scheduler.pool.free == scheduler.pool.size - len(held)
        assert len(host.on_their_way) <= most_fetches
        assert len(device.blocks) <= host.size + len(host.on_their_way)
        if not live and step >= 1200:
            break
    assert scheduler.idle and scheduler.pool.free == scheduler.pool.size
    assert seen["aborts"] and seen["hits"] and seen["preemptions"]
    if offloading:
        assert device.copied["saves"] and device.copied["fetches"] >= device.copied["loads"] > 0
        scheduler.pool.evict_unused()
        assert not device.blocks


def offloading_device(blocks):
    host = HostPages(blocks, block_pages=2, most_fetches=2)
    return Device(scheduler_of(pages=7, host=host), random.Random(0)), host


def test_a_page_is_saved_once_and_the_host_drops_what_left_the_device_first():
    device, host = offloading_device(blocks=9)
    for token in 0, 1, 0, 1, 0:
        device.finish(sequence_of([token] * 390))
    assert (device.copied["saves"], device.copied["loads"]) == (6, 9)
    for token in 2, 3, 4:
        device.finish(sequence_of([token] * 390))
    assert [sequence_of([n] * 390).page_hash(0) in host for n in range(4)] == [1, 0, 1, 1]


def test_a_reset_forgets_a_block_that_is_on_its_way():
    device, host = offloading_device(blocks=9)
    for token in 0, 1:
        device.finish(sequence_of([token] * 390))
    device.scheduler.add(returning := sequence_of([0] * 390))
    device.step()
    assert host.on_their_way
    device.scheduler.preempt_all()
    device.scheduler.pool.evict_unused()
    device.finish()
    assert not device.copied["loads"] and returning.token_ids == solo(returning)


def test_prompts_that_arrive_together_compute_their_prefix_once():
    scheduler, shared = scheduler_of(pages=30, tiles=4), [1] * 3 * PAGE
    sequences = [sequence_of([*shared, last]) for last in (0, 1, 2, 2)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert [len(scheduler.schedule().tiles) for _ in range(3)] == [4, 2, 0]
    assert [sequence.cached_tokens for sequence in sequences] == [0, 192, 192, 193]


def test_sixteen_samples_of_a_prompt_prefill_it_once():
    scheduler = scheduler_of(slots=16, pages=200, tiles=2)
    for _ in range(16):
        scheduler.add(Sequence.of(0, 0, [1] * 500, SamplingParams(), context=1000))
    plans = [scheduler.schedule() for _ in range(4)]
    assert [tile.page for plan in plans for tile in plan.tiles] == list(range(8))
    assert [start.tile for start in plans[-1].starts] == [1] * 16


def test_a_short_prompt_passes_a_long_one_which_keeps_half_the_budget():
    scheduler = scheduler_of(pages=30, tiles=4)
    long, middle, short = (sequence_of([n % 7] * n) for n in (390, 300, 10))
    for sequence in long, middle, short:
        scheduler.add(sequence)
    assert [tile.sequence for tile in scheduler.schedule().tiles] == [long, long, short, long]


@pytest.mark.parametrize(("slots", "pages"), [(4, 20), (8, 4)])
def test_a_new_caller_gets_its_share_of_full_slots_or_pages_at_once(slots, pages):
    scheduler = scheduler_of(slots, pages)
    for index in range(36):
        scheduler.add(sequence_of([index], max_tokens=20))
    scheduler.schedule()
    for _ in range(3):
        scheduler.add(sequence_of([1, 1], max_tokens=2, caller=1))
    scheduler.schedule()
    assert Counter(sequence.caller for sequence in scheduler.running) == {0: 2, 1: 2}


def test_max_tokens_reserves_nothing():
    scheduler = scheduler_of(slots=7, pages=7)
    for index in range(7):
        scheduler.add(sequence_of([index], max_tokens=CONTEXT))
    scheduler.schedule()
    assert len(scheduler.running) == 7


def test_the_least_recently_used_and_deepest_pages_are_evicted_first():
    device = Device(scheduler_of(pages=8), random.Random(0))
    old, recent = [0] * 193, [1] * 193
    for prompt in old, recent, [2] * 193:
        device.finish(sequence_of(prompt))
    cache = device.scheduler.pool.prefix_cache
    kept = [
        [cache.find(sequence_of(prompt).page_hash(page)) is not None for page in range(3)]
        for prompt in (old, recent)
    ]
    assert kept == [[True, False, False], [True] * 3]


def test_a_sequence_preempted_in_mid_prefill_resumes_from_its_pages():
    scheduler = scheduler_of(pages=8, tiles=1)
    device = Device(scheduler, random.Random(0))
    older, younger = sequence_of([0] * 50, max_tokens=100), sequence_of([1] * 390)
    scheduler.add(older)
    scheduler.add(younger)
    while not younger.preemptions:
        assert not younger.decoding
        computed = len(younger.pages)
        device.step()
    assert computed > 0
    device.finish()
    assert (older.token_ids, younger.token_ids) == (solo(older), solo(younger))

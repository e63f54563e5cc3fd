import random

import pytest

from kdtree_jax.engine.scheduler import Scheduler
from kdtree_jax.engine.sequence import Sequence

SLOTS, PAGES = 4, 9


@pytest.mark.parametrize("seed", range(20))
def test_no_page_is_leaked_or_shared_and_no_request_is_lost(seed):
    rng, scheduler = random.Random(seed), Scheduler(SLOTS, PAGES)
    arrived, started, cancelled = [], [], set()
    while len(arrived) < 200 or scheduler.waiting or scheduler.running:
        for _ in range(rng.randrange(3) if len(arrived) < 200 else 0):
            arrived.append(Sequence([0], None, pages_needed=rng.randint(1, PAGES)))
            scheduler.waiting.append(arrived[-1])
        if arrived and rng.random() < 0.2:
            cancelled.add(victim := rng.choice(arrived))
            victim.abort()
        for request in scheduler.running.values():
            if rng.random() < 0.3:
                request.finish_reason = "length"
        scheduler.release_finished()
        started += [scheduler.running[slot] for slot in scheduler.admit()]

        held = [page for request in arrived for page in request.pages]
        assert sorted(held + scheduler.free_pages) == list(range(PAGES))
        assert set(scheduler.running) <= set(range(SLOTS))
        assert all(len(r.pages) == r.pages_needed for r in scheduler.running.values())
        if scheduler.waiting and len(scheduler.running) < SLOTS:
            assert scheduler.waiting[0].pages_needed > len(scheduler.free_pages)

    assert started == [request for request in arrived if request in started]
    assert set(arrived) - set(started) <= cancelled
    assert len(scheduler.free_pages) == PAGES

"""The sizes of the passes that the scheduler plans."""

from types import SimpleNamespace

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.scheduler.host_pages import HostPages
from kdtree_jax.scheduler.pass_budget import PassBudget
from kdtree_jax.scheduler.scheduler import Scheduler
from kdtree_jax.scheduler.sequence import Sequence


def sequence_of(token, pages, max_tokens=1):
    return Sequence.of(0, 0, [token] * 64 * pages, SamplingParams(max_tokens=max_tokens), 2**19)


def scheduler_with(*sequences, streams=0, expands=True, riders=False):
    budget = PassBudget(32, 128, expands, lambda streams: riders * -(-streams // 8))
    scheduler = Scheduler(slots=32, pages=9000, budget=budget, round_tokens=8, lookahead=16)
    for _ in range(streams):
        scheduler.add(sequence_of(0, 1, max_tokens=100))
    scheduler.schedule()
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def passes(scheduler):
    return list(iter(lambda: scheduler.schedule().tiles, []))


def sizes(scheduler):
    return list(map(len, passes(scheduler)))


def test_a_pass_is_long_if_one_prompt_nearly_fills_it_and_no_stream_waits():
    assert sizes(scheduler_with(sequence_of(1, 300))) == [128, 128, 32, 12]
    assert sizes(scheduler_with(sequence_of(1, 60), sequence_of(2, 60))) == [32, 32, 32, 24]
    assert sizes(scheduler_with(sequence_of(1, 100), sequence_of(2, 110))) == [100, 110]
    assert sizes(scheduler_with(sequence_of(1, 140), sequence_of(2, 4))) == [32, 112]
    assert sizes(scheduler_with(sequence_of(1, 128), streams=1)) == [32] * 4


def test_samples_of_one_prompt_share_its_long_pass():
    assert sizes(scheduler_with(*(sequence_of(1, 100) for _ in range(16)))) == [100]


@pytest.mark.parametrize("long_tiles", [0, 128])
def test_the_turn_after_a_history_from_the_host_gets_usual_passes(long_tiles):
    host = HostPages(100, block_pages=16, most_fetches=16)
    budget = PassBudget(32, long_tiles)
    scheduler = Scheduler(slots=1, pages=200, budget=budget, round_tokens=1, lookahead=2, host=host)
    for sequence in sequence_of(1, 100), sequence_of(2, 200), sequence_of(1, 140):
        scheduler.add(sequence)
        planned = []
        while not sequence.decoding:
            host.arrive(8)
            planned.append(len(scheduler.schedule().tiles))
            host.end_step()
        scheduler.remove(sequence)
    assert planned == [0, 32, 8]


def test_a_pass_leaves_room_for_the_streams_that_ride_along():
    assert sizes(scheduler_with(sequence_of(1, 60), streams=9, riders=True)) == [30, 30]


def test_a_long_pass_holds_no_image():
    sequence = sequence_of(1, 260)
    sequence.images = (SimpleNamespace(start=130 * 64, end=131 * 64, digest="a"),)
    assert sizes(scheduler_with(sequence)) == [128, 32, 100]


def test_a_stream_that_starts_in_a_long_pass_waits_for_no_other():
    first, second = sequence_of(1, 128, max_tokens=100), sequence_of(2, 128)
    assert sizes(scheduler_with(first, second)) == [128, 32, 32, 32, 32]


@pytest.mark.parametrize("expands", [True, False])
def test_passes_shrink_with_the_context_only_while_a_stream_waits(expands):
    assert set(sizes(scheduler_with(sequence_of(1, 4096), expands=expands))) == {128}
    planned = passes(scheduler_with(sequence_of(1, 4096), streams=1, expands=expands))
    size_at = {tile.page: len(tiles) for tiles in planned for tile in tiles}
    assert list(size_at) == list(range(4096))
    expected = [32, 18, 3] if expands else [32, 6, 1]
    assert [size_at[page] for page in (0, 1024, 4000)] == expected


def test_a_short_prompt_passes_one_whose_every_tile_is_slow():
    long, short = sequence_of(1, 4096), sequence_of(2, 4)
    scheduler = scheduler_with(long, streams=1)
    while len(long.pages) < 4000:
        scheduler.schedule()
    scheduler.add(short)
    assert [tile.sequence for tile in scheduler.schedule().tiles][:5] == [long, *[short] * 4]

"""Attention for a batch whose requests share pages. Its bundles run with the other bundles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import verify_attention
from pallas_kernels.attention.latent import latent_attention
from pallas_kernels.attention.mergeable import partial_attention
from pallas_kernels.attention.parts import Part
from pallas_kernels.attention.plan import count_blocks, make_plan, read_task
from pallas_kernels.attention.sharing import find_sharing
from ref import fixtures, fused_fixtures
from ref.attention import verify_log_sums
from ref.fp8_fixtures import with_fp8_cache
from tests.support import bundles

BF16_TOLERANCE = 1e-2
BATCH, COLUMNS = 16, 600


def in_bfloat16(bundle):
    arrays = {name: array for name, array in bundle.items() if name not in ("out", "scale")}
    inputs = {k: jnp.bfloat16(v) if v.dtype == np.float16 else v for k, v in arrays.items()}
    return inputs | {"scale": float(bundle["scale"])}


@partial(jax.jit, static_argnames=("seats", "keys"))
def plan_for(page_table, lengths, seats=8, keys=64):
    tiles = -(-lengths // keys) + 1
    sharing = seats and find_sharing(page_table, lengths, seats=seats, keys=keys)
    blocks = count_blocks(len(tiles), page_table.shape[1] * 64 // keys + 1, 132)
    sizes = {"blocks": blocks, "multiprocessors": 132, "seat_rows": 64 // (seats or 1)}
    return make_plan(0 * tiles, tiles, lengths, jnp.add, sharing=sharing, **sizes), sharing


def batch_of(contexts, seed=0):
    """Each context is runs of (name, pages), and then 10 tokens. The slots are shuffled."""
    page_table, lengths = np.zeros((BATCH, COLUMNS), np.int32), np.zeros(BATCH, np.int32)
    numbers = {}
    for slot, runs in zip(np.random.RandomState(seed).permutation(BATCH), contexts, strict=False):
        names = [(name, page) for name, pages in [*runs, (slot, 1)] for page in range(pages)]
        page_table[slot, : len(names)] = [numbers.setdefault(name, len(numbers)) for name in names]
        lengths[slot] = 64 * (len(names) - 1) + 10
    return page_table, lengths


def live_tasks(plan):
    table = np.asarray(plan.tasks)
    return [task for block in range(len(table)) if (task := read_task(table, block)).tiles]


def check_and_count_tiles(page_table, lengths, seats=8, keys=64):
    """Follows each request's splits as the merge does, and returns the tiles of each block."""
    plan, sharing = jax.device_get(plan_for(page_table, lengths, seats, keys))
    tasks = {task.split: task for task in live_tasks(plan)}
    for request, (first, own, borrowed, jump) in enumerate(plan.spans.tolist()):
        seen = []
        for index in range(own + borrowed):
            split, row = divmod((first + index) * 64 + (index >= own) * jump, 64)
            task, seat = tasks[split], row // (64 // seats)
            assert seat < task.seats
            assert sharing.seated[task.unit, seat] == request
            tiles = np.arange(task.first_tile, task.first_tile + task.tiles)
            if task.unit != request:
                assert (tiles[-1] + 1) * keys <= lengths[[request, task.unit]].min()
                columns = tiles * keys // 64
                assert (page_table[request, columns] == page_table[task.unit, columns]).all()
            seen += tiles.tolist()
        assert sorted(seen) == list(range(-(-lengths[request] // keys) + 1))
    return [task.tiles for task in tasks.values()]


@pytest.mark.parametrize(
    ("contexts", "longest"),
    [
        ([[("prompt", 512)]] * 16, 9),
        ([[("prompt", 512), (f"pair {i // 2}", 2)] for i in range(16)], 10),
        ([[("system", 32), (f"task {i // 4}", 480)] for i in range(16)], 18),
        ([[("system", 32), (f"task {min(i, 8)}", 8 if i < 8 else 480)] for i in range(16)], 6),
        ([[("a", 500)]] * 7 + [[("b", 100)]] * 5 + [[("c", 60)], [("d", 9)]], 7),
    ],
    ids=["one group", "pairs share more", "four groups", "a group among loners", "idle slots"],
)
def test_shared_pages_are_read_once_for_eight_requests_in_any_order(contexts, longest):
    for seed in range(5):
        assert max(check_and_count_tiles(*batch_of(contexts, seed))) <= longest


@pytest.mark.parametrize(("seats", "keys"), [(8, 64), (2, 32)])
def test_every_request_sees_each_of_its_tiles_once(seats, keys):
    rng = np.random.RandomState(0)
    for _ in range(40):
        # Tables part at random columns, may meet again, and agree past their lengths.
        page_table = (rng.random_sample((BATCH, COLUMNS)) < rng.choice([0.002, 0.03])).astype("i4")
        lengths = rng.randint(0, rng.choice([200, 64 * COLUMNS]), BATCH).astype(np.int32)
        check_and_count_tiles(page_table, lengths, seats, keys)


def test_a_batch_that_shares_nothing_keeps_its_plan():
    batch = batch_of([[(f"prompt {i}", 9 * i)] for i in range(12)])
    with_search, without = plan_for(*batch)[0], plan_for(*batch, seats=None)[0]
    assert [task._replace(jump=0) for task in live_tasks(with_search)] == live_tasks(without)


def test_riders_get_right_parts_for_the_split_cache(backend):
    bundle = bundles.read("verify_shared_plain")
    plan, _ = plan_for(bundle["page_table"], bundle["lengths"])
    assert np.count_nonzero(plan.spans[:, 2]) == 3
    part = partial_attention(**in_bfloat16(bundle), value_dim=64, backend=backend)
    outputs, log2_sums = Part.unpack(part, jnp.bfloat16)
    assert bundles.relative_error(outputs, bundle.pop("out")) < BF16_TOLERANCE
    np.testing.assert_allclose(log2_sums * np.log(2), verify_log_sums(**bundle), atol=1e-3, rtol=0)


def test_a_nan_reaches_no_other_request(backend):
    """Request 0 leads 3 and 5, and 1 leads 4."""
    bundle = bundles.read("verify_shared_plain")
    bundle["q"][[0, 4]] = bundle["tree_kv"][[0, 4]] = np.nan
    bundle["cache"][bundle["page_table"][0, 3]] = np.nan
    out = verify_attention(**in_bfloat16(bundle), value_dim=64, backend=backend)
    out, others = np.asarray(out, np.float32), [1, 2, 3, 5]
    assert np.isnan(out[[0, 4]]).all()
    assert bundles.relative_error(out[others], bundle["out"][others]) < BF16_TOLERANCE


def groups_and_loners(rng, batch, pages):
    """Some requests end inside a page that others fill."""
    prefixes = rng.choice(["a" * pages, "a" * (pages - 3) + "bbb", "a" * 9 + "c" * 20, ""], batch)
    return [max(64 * len(prefix) + rng.randint(-99, 200), 0) for prefix in prefixes], list(prefixes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "nodes", "pages"), [(16, 1, 128), (5, 2, 64), (12, 3, 30), (9, 4, 30), (80, 1, 12)]
)
@pytest.mark.parametrize("wgmma", [True, False])
def test_kimi_sized_groups_are_right_and_repeatable(batch, nodes, pages, wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    rng = np.random.RandomState(0)
    lengths, prefixes = groups_and_loners(rng, batch, pages)
    bundle = fused_fixtures.latent_bundle(rng, lengths, nodes, 8, 512, 128, prefixes)
    inputs = in_bfloat16(bundle)
    first, *others = (latent_attention(**inputs, backend="mosaic") for _ in range(5))
    assert bundles.relative_error(first, bundle["out"]) < BF16_TOLERANCE
    assert all((first == other).all() for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("wgmma", [True, False])
def test_groups_share_an_fp8_cache(wgmma, without_wgmma):
    if not wgmma:
        without_wgmma()
    rng = np.random.RandomState(0)
    lengths, prefixes = groups_and_loners(rng, 16, 40)
    bundle = with_fp8_cache(rng, fixtures.verify_bundle(rng, lengths, 0, 8, 512, prefixes=prefixes))
    inputs = in_bfloat16(bundle) | {"cache": bundle["cache"].view(np.int16)}
    out = verify_attention(**inputs, backend="mosaic")
    assert bundles.relative_error(out, bundle["out"]) < BF16_TOLERANCE

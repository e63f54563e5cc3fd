"""How attention's work is shared out among blocks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention.plan import count_blocks, make_plan, read_task


@pytest.mark.parametrize(
    ("tiles", "multiprocessors", "longest"),
    [
        ([1025], 132, 8),
        ([1025], 188, 6),
        ([1025, *[17] * 31], 132, 15),
        ([*[1] * 139, 1025], 132, 16),
        ([65] * 128, 132, 65),
        (list(np.repeat(range(1, 33), 8)), 132, 32),
    ],
    ids=["long", "more multiprocessors", "ragged", "mostly idle", "a full wave", "a prompt"],
)
def test_each_tile_goes_to_one_block_and_no_block_is_long(tiles, multiprocessors, longest):
    tiles = np.int32(tiles)
    blocks = count_blocks(len(tiles), 2000, multiprocessors)
    sizes = {"blocks": blocks, "multiprocessors": multiprocessors}
    plan_for = jax.jit(partial(make_plan, page_of=jnp.add, **sizes))
    plan = plan_for(np.full(len(tiles), 3, np.int32), tiles, tiles)
    table = np.asarray(plan.tasks)
    tasks = [read_task(table, block) for block in range(blocks)]
    tasks = sorted((task for task in tasks if task.tiles), key=lambda task: task.split)
    covered = [(t.unit, t.first_tile + step) for t in tasks for step in range(t.tiles)]
    assert covered == [(unit, 3 + i) for unit, n in enumerate(tiles.tolist()) for i in range(n)]
    assert [task.split for task in tasks] == list(range(np.asarray(plan.spans)[:, 1].sum()))
    assert longest / 2 < max(task.tiles for task in tasks) <= longest

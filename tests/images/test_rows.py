"""The table of images' embeddings, under the real scheduler and with a pretend tower."""

import random

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.images.prompt_image import PromptImage, place_images
from kdtree_jax.scheduler.image_rows import NO_ROW, ImageRows, rows_needed
from kdtree_jax.scheduler.pass_budget import PassBudget
from kdtree_jax.scheduler.scheduler import Scheduler
from kdtree_jax.scheduler.sequence import Sequence

PAD, TILES, LARGEST = 9, 4, 400


def random_sequence(rng, caller):
    """Its images come from a small stock, so that prompts repeat them at other offsets."""
    sizes = rng.choices([1, 2, 63, 64, 65, 130, 399, LARGEST], k=rng.randint(1, 5))
    images = [PromptImage(f"{size}/{rng.randrange(3)}", 1, size) for size in sizes]
    ids = [token for _ in images for token in [1] * rng.choice([0, 0, 5, 70]) + [PAD]]
    ids, placed = place_images([*ids, 2], PAD, images)
    params = SamplingParams(max_tokens=1, cache_salt=rng.choice("ab"))
    sequence = Sequence.of(caller, 0, ids, params, context=4096)
    sequence.images = placed
    return sequence


@pytest.mark.parametrize("seed", range(5))
def test_every_token_of_a_pass_finds_its_own_images_row(seed):
    rng = random.Random(seed)
    rows, table, announced = ImageRows(rows_needed(TILES * 64, LARGEST)), {}, set()

    def has_pixels(tile):
        announced.update((tile.sequence, image.digest) for image in rows.missing(tile))
        return rng.random() < 0.8

    sizes = {"slots": 6, "pages": 150, "round_tokens": 1, "lookahead": 2}
    scheduler = Scheduler(budget=PassBudget(TILES), has_pixels=has_pixels, **sizes)
    for caller in range(60):
        scheduler.add(random_sequence(rng, caller))
    while not scheduler.idle:
        announced.clear()
        plan = scheduler.schedule()
        encodes, found = rows.plan(plan.tiles)
        for sequence, image, places in encodes:
            assert (sequence, image.digest) in announced
            salt = sequence.params.cache_salt
            table |= {row: (salt, image.digest, i) for i, row in enumerate(places) if row != NO_ROW}
        for (sequence, page), places in zip(plan.tiles, found, strict=True):
            expected = {
                image.start + i: (sequence.params.cache_salt, image.digest, i)
                for image in sequence.images
                for i in range(image.tokens)
            }
            positions = range(page * 64, page * 64 + 64)
            assert list(map(table.get, places)) == list(map(expected.get, positions))
        for start in plan.starts:
            scheduler.remove(start.sequence)

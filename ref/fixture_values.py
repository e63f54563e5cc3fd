"""The values that bundles are made of."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.random import RandomState

Bundle = dict[str, np.ndarray]
PAGE_SIZE = 64


def bfloat16_values(rng: RandomState, *shape: int) -> np.ndarray:
    """Values in [-2, 2] that float16 and bfloat16 both hold exactly."""
    return (rng.randint(-64, 65, shape) / 32).astype(np.float16)


def paged_cache(
    rng: RandomState, lengths: list[int], width: int, prefixes: Sequence[str] = ()
) -> Bundle:
    """Shuffled pages. Every row that no request uses is NaN, and so is page 0.

    A prefix has a letter for each of a request's first pages. Requests share pages for as long as
    their prefixes agree.
    """
    prefixes = prefixes or [""] * len(lengths)
    names = [
        [
            prefix[: column + 1] if column < len(prefix) else (request, column)
            for column in range(-(-length // PAGE_SIZE))
        ]
        for request, (length, prefix) in enumerate(zip(lengths, prefixes, strict=True))
    ]
    distinct = dict.fromkeys(chain(*names))
    pages = dict(zip(distinct, 1 + rng.permutation(len(distinct)), strict=True))
    cache = np.full((1 + len(pages), PAGE_SIZE, width), np.nan, np.float16)
    page_table = np.zeros((len(lengths), max(map(len, names)) + 1), np.int32)
    for request, length in enumerate(lengths):
        for column, name in enumerate(names[request]):
            page = page_table[request, column] = pages[name]
            rows = min(PAGE_SIZE, length - column * PAGE_SIZE)
            if np.isnan(cache[page, rows - 1, 0]):
                cache[page, :rows] = bfloat16_values(rng, rows, width)
    return {"cache": cache, "page_table": page_table, "lengths": np.array(lengths, np.int32)}


def portable(values: np.ndarray) -> np.ndarray:
    """Rounds to multiples of 2^-20, since the last bits of a float64 sum depend on the CPU."""
    return (np.round(values * 2**20) / 2**20 + 0.0).astype(np.float32)

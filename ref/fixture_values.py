"""The values that bundles are made of."""

import numpy as np
from numpy.random import RandomState

Bundle = dict[str, np.ndarray]
PAGE_SIZE = 64


def bfloat16_values(rng: RandomState, *shape: int) -> np.ndarray:
    """Values in [-2, 2] that float16 and bfloat16 both hold exactly."""
    return (rng.randint(-64, 65, shape) / 32).astype(np.float16)


def paged_cache(rng: RandomState, lengths: list[int], width: int) -> Bundle:
    """Shuffled pages. Every row that no request uses is NaN, and so is page 0."""
    counts = [-(-length // PAGE_SIZE) for length in lengths]
    free = iter(1 + rng.permutation(sum(counts)))
    cache = np.full((1 + sum(counts), PAGE_SIZE, width), np.nan, np.float16)
    page_table = np.zeros((len(lengths), max(counts) + 1), np.int32)
    for request, length in enumerate(lengths):
        for column, start in enumerate(range(0, length, PAGE_SIZE)):
            page = page_table[request, column] = next(free)
            rows = min(PAGE_SIZE, length - start)
            cache[page, :rows] = bfloat16_values(rng, rows, width)
    return {"cache": cache, "page_table": page_table, "lengths": np.array(lengths, np.int32)}


def portable(values: np.ndarray) -> np.ndarray:
    """Rounds to multiples of 2^-20, since the last bits of a float64 sum depend on the CPU."""
    return (np.round(values * 2**20) / 2**20 + 0.0).astype(np.float32)

"""Writes to a paged cache."""

import numpy as np


def write_entries(
    cache: np.ndarray, entries: np.ndarray, sources: np.ndarray, pages: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """cache [layers, pages, rows, width], entries [layers, T, width], and the rest [M]."""
    written = cache.copy()
    for source, page, row in zip(sources, pages, rows, strict=True):
        if page < cache.shape[1]:
            written[:, page, row] = entries[:, source]
    return written

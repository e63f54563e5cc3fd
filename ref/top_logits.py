"""Each row's largest logits, by sorting, and its logsumexp in float64."""

import numpy as np


def top_logits(logits: np.ndarray, topk: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """logits [rows, V] -> values [rows, K], columns [rows, K] and logsumexp [rows]."""
    logits = np.where(np.isnan(logits), -np.inf, logits) + np.float32(0)
    columns = np.argsort(-logits, kind="stable")[:, :topk].astype(np.int32)
    log_totals = np.logaddexp.reduce(logits.astype(np.float64), 1)
    return np.take_along_axis(logits, columns, 1), columns, np.asarray(log_totals)

"""Attention in float64, with the scores written out."""

import numpy as np


def masked_attention(
    q: np.ndarray, keys: np.ndarray, values: np.ndarray, mask: np.ndarray, scale: float
) -> np.ndarray:
    """q [Q, H, d], keys [N, G, d], values [N, G, v] and mask [Q, N] -> [Q, H, v].

    Each of the G key-value heads serves H / G consecutive heads. A query that sees nothing gives 0.
    """
    group = q.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x.astype(np.float64), group, 1) for x in (keys, values))
    scores = q.astype(np.float64).transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * scale
    top = scores.max(-1, keepdims=True, where=mask, initial=-np.inf)
    weights = np.exp(scores - top, where=mask, out=np.zeros_like(scores))
    weights /= np.where(mask.any(-1, keepdims=True), weights.sum(-1, keepdims=True), 1)
    return (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def read_pages(cache: np.ndarray, pages: np.ndarray, length: int) -> np.ndarray:
    """The first `length` rows [length, W] that `pages` [P] names in `cache` [pages, size, W]."""
    page, offset = np.divmod(np.arange(length), cache.shape[1])
    return cache[pages[page], offset]


def verify_attention(
    q: np.ndarray,
    tree_kv: np.ndarray,
    cache: np.ndarray,
    page_table: np.ndarray,
    lengths: np.ndarray,
    visibility: np.ndarray,
    scale: float,
    value_dim: int,
) -> np.ndarray:
    """Absorbed MLA: q [B, Q, H, W] over the cache and tree_kv [B, Q, W] -> [B, Q, H, value_dim]."""
    outputs = []
    for request, length in enumerate(lengths):
        context = read_pages(cache, page_table[request], length)
        rows = np.concatenate([context, tree_kv[request]])[:, None]
        mask = np.pad(visibility[request], ((0, 0), (length, 0)), constant_values=True)
        outputs.append(masked_attention(q[request], rows, rows[..., :value_dim], mask, scale))
    return np.stack(outputs)


def verify_log_sums(
    q: np.ndarray,
    tree_kv: np.ndarray,
    cache: np.ndarray,
    page_table: np.ndarray,
    lengths: np.ndarray,
    visibility: np.ndarray,
    scale: float,
) -> np.ndarray:
    """The log-sum-exps [B, Q, H] of `verify_attention`'s scores."""
    log_sums = []
    for request, length in enumerate(lengths):
        rows = np.concatenate([read_pages(cache, page_table[request], length), tree_kv[request]])
        scores = q[request].astype(np.float64) @ rows.astype(np.float64).T * scale
        mask = np.pad(visibility[request], ((0, 0), (length, 0)), constant_values=True)
        log_sums.append(np.logaddexp.reduce(np.where(mask[:, None], scores, -np.inf), -1))
    return np.stack(log_sums)


def grouped_attention(
    q: np.ndarray,
    new_kv: np.ndarray,
    cache: np.ndarray,
    page_table: np.ndarray,
    lengths: np.ndarray,
    visibility: np.ndarray,
    depths: np.ndarray,
    window: int | None,
) -> np.ndarray:
    """q [B, Q, H, d] over rows that hold each key-value head's key, then its value."""
    head_dim = q.shape[-1]
    outputs = []
    for request, length in enumerate(lengths):
        rows = np.concatenate([read_pages(cache, page_table[request], length), new_kv[request]])
        keys, values = np.split(rows.reshape(len(rows), -1, 2 * head_dim), 2, -1)
        mask = np.pad(visibility[request], ((0, 0), (length, 0)), constant_values=True)
        if window is not None:
            positions = np.concatenate([np.arange(length), length + depths[request]])
            mask &= abs(positions[length:, None] - positions) < window
        outputs.append(masked_attention(q[request], keys, values, mask, head_dim**-0.5))
    return np.stack(outputs)


def expanded_attention(
    q: np.ndarray,
    cache: np.ndarray,
    pages: np.ndarray,
    length: int,
    starts: np.ndarray,
    key_up: np.ndarray,
    value_up: np.ndarray,
    scale: float,
) -> np.ndarray:
    """Causal MLA of tiles q [B, 64, H, d] at `starts` in one sequence -> [B, 64, H, value].

    key_up is [H, rank, plain], and value_up [H, value, rank]. A tile that starts at -1 gives zeros.
    """
    latent, rotary = np.split(
        read_pages(cache, pages, length).astype(np.float64), [key_up.shape[1]], 1
    )
    keys = np.stack([np.concatenate([latent @ head, rotary], 1) for head in key_up], 1)
    values = np.stack([latent @ head.T for head in value_up], 1)
    masks = np.arange(length) <= starts[:, None, None] + np.arange(q.shape[1])[:, None]
    masks[starts < 0] = False
    tiles = zip(q, masks, strict=True)
    return np.stack([masked_attention(tile, keys, values, mask, scale) for tile, mask in tiles])

"""The bundles of the FP8 cache. KDTR has no int16, so two of a row's words make an int32."""

import numpy as np
from numpy.random import RandomState

from ref import fp8
from ref.attention import expanded_attention, verify_attention
from ref.cache import write_entries
from ref.fixture_values import Bundle, portable
from ref.fused_fixtures import expanded_bundle, write_bundle


def _random_rows(rng: RandomState, cache: np.ndarray, rank: int) -> np.ndarray:
    """`cache` with a new latent, of a size that differs by row. Rows of NaN become all ones."""
    shape = (*cache.shape[:-1], rank)
    sizes = 2.0 ** -rng.randint(0, 5, (*shape[:-1], 1))
    uniform = 2 * rng.random_sample(shape) - 1
    latent = 4 * uniform * uniform * uniform * sizes  # some codes are subnormal
    rows = fp8.pack(np.concatenate([latent, np.nan_to_num(cache[..., rank:])], -1), rank)
    return np.where(np.isnan(cache[..., :1]), np.int16(-1), rows)


def with_fp8_cache(rng: RandomState, verify: Bundle) -> Bundle:
    """Turns a bundle of `verify_attention` into one over FP8 rows."""
    rank = verify["out"].shape[-1]
    rows = _random_rows(rng, verify["cache"], rank)
    inputs = {name: array for name, array in verify.items() if name not in ("cache", "out")}
    out = verify_attention(cache=fp8.unpack(rows, rank), value_dim=rank, **inputs)  # type: ignore[arg-type]
    return inputs | {"cache": rows.view(np.int32), "out": portable(out)}


def fp8_expanded_bundle(
    rng: RandomState, length: int, starts: list[int], heads: int, rank: int
) -> Bundle:
    bundle = expanded_bundle(rng, length, starts, heads, rank)
    rows = _random_rows(rng, bundle["cache"], rank)
    inputs = {name: array for name, array in bundle.items() if name not in ("cache", "out")}
    out = expanded_attention(cache=fp8.unpack(rows, rank), **inputs)  # type: ignore[arg-type]
    return inputs | {"cache": rows.view(np.int32), "out": portable(out)}


def fp8_write_bundle(rng: RandomState, layers: int, rank: int, tokens: int) -> Bundle:
    """Entries of every size, from zero to infinity. Many values are ties."""
    bundle = write_bundle(rng, layers, rank + 64, tokens)
    shape = bundle["entries"].shape
    sizes = 2.0 ** np.linspace(-22, 14, shape[0] * shape[1]).round().reshape(*shape[:2], 1)
    entries = rng.randint(-255, 256, shape) * 2.0 ** -rng.randint(7, 20, shape) * sizes
    first, second, third = bundle["sources"][bundle["pages"] < 3][:3]
    entries[0, first] = 0
    entries[0, second, [1, 2, rank, rank + 9]] = np.inf, -(2.0**127), -np.inf, np.inf
    entries[:2, third, 0] = np.array([464, 466]) / 2**3  # the largest of one scale, and the next
    rows = fp8.pack(entries, rank)
    cache = _random_rows(rng, bundle["cache"], rank)
    out = write_entries(cache, rows, bundle["sources"], bundle["pages"], bundle["rows"])
    return bundle | {
        "cache": cache.view(np.int32),
        "entries": entries.astype(np.float32),
        "rounded": fp8.unpack(rows, rank).astype(np.float32),
        "out": out.view(np.int32),
    }

"""The bundles of the fused layer's ops, of expanded attention and of the cache's writes."""

from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from ref import fused
from ref.attention import expanded_attention
from ref.cache import write_entries
from ref.fixture_values import Bundle, bfloat16_values, paged_cache, portable

_EPS = 2.0**-6  # large enough to show in a result
_ROTARY = 64


def _matrix(rng: RandomState, *shape: int) -> np.ndarray:
    """Scaled by a power of two, so that products have about the size of their inputs."""
    return bfloat16_values(rng, *shape) / np.float16(2 ** (shape[-1].bit_length() // 2))


def norm_project_bundle(
    rng: RandomState, tokens: int, inputs: int, outputs: int, ffn: int, update: bool
) -> Bundle:
    """Tokens differ in size. Without an update, x has 64 more columns that must not count."""
    sizes = np.float16(2) ** -(np.arange(tokens, dtype=np.float16)[:, None] % 4)
    arrays = {
        "x": bfloat16_values(rng, tokens, inputs if update else inputs + 64) * sizes,
        "gain": bfloat16_values(rng, inputs),
    }
    if update:
        arrays["update"] = bfloat16_values(rng, tokens, inputs) * sizes
    if outputs:
        arrays["weight"] = _matrix(rng, outputs, inputs)
    if ffn:
        arrays["gate_up"] = _matrix(rng, 2 * ffn, inputs)
    results = fused.norm_project(eps=_EPS, **arrays)
    return arrays | {"eps": np.array(_EPS)} | {name: portable(x) for name, x in results.items()}


def project_bundle(
    rng: RandomState, tokens: int, inputs: int, outputs: int, per_token: int
) -> Bundle:
    """The terms of an expert id -1 are NaN."""
    arrays = {"x": bfloat16_values(rng, tokens, inputs), "weight": _matrix(rng, outputs, inputs)}
    if per_token:
        arrays["expert_ids"] = rng.randint(-1, 3, (tokens, per_token)).astype(np.int32)
        arrays["terms"] = bfloat16_values(rng, tokens, per_token, outputs)
        arrays["terms"][arrays["expert_ids"] < 0] = np.nan
    return arrays | {"out": portable(fused.project(**arrays))}


def with_shared_expert(rng: RandomState, experts: Bundle, width: int) -> Bundle:
    """Turns a bundle of `routed_experts` into one of `all_experts`."""
    tokens, hidden = experts["x"].shape
    shared = {
        "shared_activations": bfloat16_values(rng, tokens, width),
        "shared_down": _matrix(rng, hidden, width),
    }
    inputs = {name: array for name, array in experts.items() if name != "out"} | shared
    return inputs | {"out": portable(fused.all_experts(**inputs))}


def absorb_bundle(
    rng: RandomState,
    batch: int,
    nodes: int,
    heads: int,
    rank: int,
    interleaved: bool,
    q_rank: int = 0,
) -> Bundle:
    """With a `q_rank`, `q_gain` and `q_up` stand in for `q`."""
    plain = 128
    arrays = {
        "q": bfloat16_values(rng, batch, nodes, heads, plain + _ROTARY),
        "compressed": bfloat16_values(rng, batch, nodes, (q_rank or 128) + rank + _ROTARY),
        "gain": bfloat16_values(rng, rank),
        "key_up": _matrix(rng, heads, rank, plain),
        "turns": (2 * rng.random_sample((batch, nodes, _ROTARY)) - 1).astype(np.float32),
    }
    q = arrays.pop("q")
    given = {"q": q}
    if q_rank:
        up = _matrix(rng, heads * (plain + _ROTARY), q_rank)
        given = {"q_gain": bfloat16_values(rng, q_rank), "q_up": up}
        q = fused.low_rank_queries(arrays["compressed"], **given, heads=heads, eps=_EPS)
    queries, entries = fused.absorb(q, eps=_EPS, interleaved=interleaved, **arrays)
    settings = {"eps": np.array(_EPS), "interleaved": np.array(interleaved)}
    results = {"queries": portable(queries), "entries": portable(entries)}
    return given | arrays | settings | results


def latent_bundle(
    rng: RandomState,
    lengths: list[int],
    nodes: int,
    heads: int,
    rank: int,
    value_dim: int,
    prefixes: Sequence[str] = (),
) -> Bundle:
    batch, width = len(lengths), rank + _ROTARY
    arrays = {
        "q": bfloat16_values(rng, batch, nodes, heads, width),
        "new_rows": bfloat16_values(rng, batch, nodes + -nodes % 8, width),
        **paged_cache(rng, lengths, width, prefixes),
        "visibility": np.tile(np.tri(nodes, dtype=bool), (batch, 1, 1)),
        "value_up": _matrix(rng, heads, value_dim, rank),
    }
    scale = 1.5 / np.sqrt(width)
    out = fused.latent_attention(scale=scale, **arrays)
    return arrays | {"scale": np.array(scale), "out": portable(out)}


def expanded_bundle(
    rng: RandomState, length: int, starts: list[int], heads: int, rank: int
) -> Bundle:
    context = paged_cache(rng, [length], rank + _ROTARY)
    arrays = {
        "q": bfloat16_values(rng, len(starts), 64, heads, 128 + _ROTARY),
        "cache": context["cache"],
        "pages": context["page_table"][0],
        "starts": np.array(starts, np.int32),
        "key_up": _matrix(rng, heads, rank, 128),
        "value_up": _matrix(rng, heads, 128, rank),
    }
    out = expanded_attention(length=length, scale=1 / 16, **arrays)
    settings = {"length": np.array(length, np.int32), "scale": np.array(1 / 16)}
    return arrays | settings | {"out": portable(out)}


def write_bundle(rng: RandomState, layers: int, width: int, tokens: int) -> Bundle:
    """Three pages of four rows. Every third write is dropped."""
    pages, rows = np.divmod(rng.permutation(12)[:tokens].astype(np.int32), 4)
    pages[1::6] = 3
    pages[4::6] = 2**30
    arrays = {
        "cache": bfloat16_values(rng, layers, 3, 4, width),
        "entries": bfloat16_values(rng, layers, tokens + 2, width),
        "sources": rng.permutation(tokens + 2)[:tokens].astype(np.int32),
        "pages": pages,
        "rows": rows,
    }
    return arrays | {"out": write_entries(**arrays)}

"""Attention at the shapes of one GPU's share of Kimi K2.6, out of eight."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kdtree_jax.benchmarks.kernels import baselines, flashinfer_mla
from kdtree_jax.benchmarks.kernels.case import DEPTH, Case, Inputs, both, normal, rotation
from pallas_kernels import verify_attention
from pallas_kernels.attention import grouped_attention
from pallas_kernels.attention import mosaic as attention_mosaic
from pallas_kernels.attention.geometry import PAGE_SIZE, Geometry
from pallas_kernels.backends import Card, current_card
from pallas_kernels.expanded import expanded_attention

HEADS = 8
ROW = 576
LATENT = 512
SCALE = 0.05


def paged_cases() -> Iterator[Callable[[], Case]]:
    for batch, nodes, context in (16, 32, 8192), (64, 8, 8192), (1, 8, 65_536), (1, 8, 4096):
        yield partial(_attention, nodes, [context] * batch)
    yield partial(_attention, 8, [65_536, *[1024] * 31])
    yield _drafter_attention


def expanded_cases() -> Iterator[Callable[[], Case]]:
    for tokens, context in (512, 65_536), (1024, 32_768), (2048, 32_768):
        yield partial(_expanded_attention, tokens, context)


def _without_wgmma() -> Card:
    return current_card()._replace(wgmma=False)


def _paged(seed: int, nodes: int, lengths: list[int], query: int, width: int) -> Inputs:
    """Shuffled pages under a causal mask."""
    batch = len(lengths)
    used = np.arange(0, max(lengths), PAGE_SIZE) < np.array(lengths)[:, None]
    pages = int(used.sum())
    page_table = np.zeros(used.shape, np.int32)
    page_table[used] = np.random.default_rng(seed).permutation(pages)
    return jax.device_put((
        normal(seed, (batch, nodes, HEADS, query)),
        normal(seed + 100, (batch, nodes, width)),
        normal(seed + 200, (pages, PAGE_SIZE, width)),
        page_table,
        np.array(lengths, np.int32),
        np.broadcast_to(np.tri(nodes, dtype=bool), (batch, nodes, nodes)),
    ))  # fmt: skip


def _attention(nodes: int, lengths: list[int]) -> Case:
    batch = len(lengths)
    equal = len(set(lengths)) == 1

    def on_mma(*inputs: Array) -> Array:
        depths = jnp.zeros((batch, nodes), jnp.int32)
        geometry = Geometry.latent(ROW, LATENT, SCALE)
        return attention_mosaic.attend(*inputs, depths, geometry=geometry, card=_without_wgmma())

    moved = 2 * (sum(lengths) * ROW + batch * nodes * HEADS * (ROW + LATENT))
    inputs = [_paged(seed, nodes, lengths, ROW, ROW) for seed in rotation(moved)]
    context = lengths[0] if equal else f"{lengths[0]} and {batch - 1} of {lengths[-1]}"
    # The baselines without pages need equal contexts.
    unpaged = {"XLA, no pages or mask": partial(baselines.dense_attention, SCALE)} if equal else {}
    return Case(
        f"attention: batch {batch}, {nodes} node(s), context {context}",
        inputs,
        both(verify_attention, scale=SCALE) | {"on mma": on_mma} | unpaged,
        moved,
        2 * nodes * HEADS * sum(lengths) * (ROW + LATENT),
        torch=partial(baselines.torch_attention, SCALE) if equal else None,
        flashinfer=partial(flashinfer_mla.attention, SCALE, LATENT),
    )


def _expanded_attention(tokens: int, context: int) -> Case:
    head = 128
    length = context + tokens
    rotary = ROW - LATENT
    cache = normal(1, (length // PAGE_SIZE, PAGE_SIZE, ROW))
    inputs = (
        normal(0, (tokens // PAGE_SIZE, PAGE_SIZE, HEADS, head + rotary)),
        cache,
        np.random.default_rng(0).permutation(length // PAGE_SIZE).astype(np.int32),
        np.int32(length),
        np.arange(context, length, PAGE_SIZE, dtype=np.int32),
        normal(2, (HEADS, LATENT, head)) * LATENT**-0.5,
        normal(3, (HEADS, head, LATENT)) * LATENT**-0.5,
    )
    attending = tokens * (context + tokens / 2) * (2 * head + rotary)
    return Case(
        f"expanded attention: {tokens} tokens, context {context}",
        [jax.device_put(inputs)],
        both(expanded_attention, scale=SCALE),
        flops=2 * HEADS * (attending + length * LATENT * 2 * head),
    )


def _drafter_attention() -> Case:
    context = 4096
    head_dim = 128
    depths = jnp.arange(DEPTH + 1)[None]
    moved = 2 * context * 2 * head_dim

    def on_mma(*inputs: Array) -> Array:
        geometry = Geometry.grouped(1, head_dim, None)
        return attention_mosaic.attend(*inputs, geometry=geometry, card=_without_wgmma())

    paged = partial(_paged, nodes=DEPTH + 1, lengths=[context], query=head_dim)
    inputs = [(*paged(seed, width=2 * head_dim), depths) for seed in rotation(moved)]
    name = f"grouped attention: batch 1, 8 nodes, context {context}"
    return Case(name, inputs, both(grouped_attention) | {"on mma": on_mma}, moved)

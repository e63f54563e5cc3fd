"""The kernels' problems at the shapes of one GPU's share of Kimi K2.6, out of eight."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kdtree_jax.benchmarks.kernels import baselines, flashinfer_mla
from pallas_kernels import accept_tree, build_tree, verify_attention
from pallas_kernels.attention import grouped_attention
from pallas_kernels.attention import mosaic as attention_mosaic
from pallas_kernels.attention.geometry import PAGE_SIZE, Geometry
from pallas_kernels.backends import Card, current_card
from pallas_kernels.expanded import expanded_attention
from pallas_kernels.experts import Packed, routed_experts
from pallas_kernels.top_logits import top_logits

HIDDEN = 7168
WIDTH = 256
EXPERTS = 384
PER_TOKEN = 8
VOCABULARY = 163_840
HEADS = 8
ROW = 576
LATENT = 512
DEPTH = 7
SCALE = 0.05
_ROTATED_BYTES = 200e6  # several times any L2
_MAX_ROTATION = 48

Inputs = tuple[Any, ...]


class Case(NamedTuple):
    name: str
    inputs: list[Inputs]  # taken in turn
    jax: dict[str, Callable[..., Any]]  # by column; each must give the result of "XLA"
    moved_bytes: float = 0
    flops: float = 0
    # Each makes a baseline from the inputs: a function, and its own inputs.
    torch: Callable[..., tuple[Callable[..., Any], list[Inputs]]] | None = None
    flashinfer: Callable[..., tuple[Callable[..., Any], list[Inputs]]] | None = None
    host: Callable[..., Any] | None = None


def cases() -> Iterator[Callable[[], Case]]:
    for batch, nodes, context in (16, 32, 8192), (64, 8, 8192), (1, 8, 65_536), (1, 8, 4096):
        yield partial(_attention, nodes, [context] * batch)
    yield partial(_attention, 8, [65_536, *[1024] * 31])
    yield partial(_attention, 1, [2048] * 16)
    yield partial(_attention, 1, [32_768 + PAGE_SIZE] * 16, shared=32_768)
    yield _expanded_attention
    yield _drafter_attention
    for tokens in 1, 8, 32, 64, 256, 512, 2048, 8192:
        yield partial(_experts, tokens)
    for tokens in 512, 8192:
        yield partial(_experts, tokens, crowded=True)
    yield _top_logits
    for budget in 31, 63:
        for batch in 1, 64:
            yield partial(_build, batch, budget)
    for batch in 1, 64:
        yield partial(_accept, batch)


def _both(op: Callable[..., Any], **static: Any) -> dict[str, Callable[..., Any]]:
    return {
        name: partial(op, backend=b, **static) for name, b in (("ours", "mosaic"), ("XLA", "xla"))
    }


def _without_wgmma() -> Card:
    return current_card()._replace(wgmma=False)


def _rotation(moved_bytes: float) -> range:
    return range(min(math.ceil(_ROTATED_BYTES / moved_bytes), _MAX_ROTATION))


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def _candidates(seed: int, batch: int, topk: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    log_probs = -rng.exponential(0.7, (batch, DEPTH, topk)).cumsum(-1).astype(np.float32)
    token_ids = rng.random(log_probs.shape).argsort().astype(np.int32)
    return log_probs, token_ids, np.zeros(batch, np.int32)


def _paged(
    seed: int, nodes: int, lengths: list[int], query: int, width: int, shared: int = 0
) -> Inputs:
    """Shuffled pages under a causal mask. All requests start with the same `shared` tokens."""
    batch = len(lengths)
    common = slice(shared // PAGE_SIZE)
    used = np.arange(0, max(lengths), PAGE_SIZE) < np.array(lengths)[:, None]
    used[1:, common] = False
    pages = int(used.sum())
    page_table = np.zeros(used.shape, np.int32)
    page_table[used] = np.random.default_rng(seed).permutation(pages)
    page_table[1:, common] = page_table[0, common]
    return jax.device_put((
        _normal(seed, (batch, nodes, HEADS, query)),
        _normal(seed + 100, (batch, nodes, width)),
        _normal(seed + 200, (pages, PAGE_SIZE, width)),
        page_table,
        np.array(lengths, np.int32),
        np.broadcast_to(np.tri(nodes, dtype=bool), (batch, nodes, nodes)),
    ))  # fmt: skip


def _attention(nodes: int, lengths: list[int], shared: int = 0) -> Case:
    batch = len(lengths)
    ragged = len(set(lengths)) > 1

    def on_mma(*inputs: Array) -> Array:
        depths = jnp.zeros((batch, nodes), jnp.int32)
        geometry = Geometry.latent(ROW, LATENT, SCALE)
        return attention_mosaic.attend(*inputs, depths, geometry=geometry, card=_without_wgmma())

    distinct_tokens = sum(lengths) - (batch - 1) * shared
    moved = 2 * (distinct_tokens * ROW + batch * nodes * HEADS * (ROW + LATENT))
    context = f"{lengths[0]} and {batch - 1} of {lengths[-1]}" if ragged else lengths[0]
    dense = not ragged and not shared  # the baselines without pages need equal, separate contexts
    unpaged = {"XLA, no pages or mask": partial(baselines.dense_attention, SCALE)} if dense else {}
    return Case(
        f"attention: batch {batch}, {nodes} node(s), context {context}"
        + (f", {shared} shared" if shared else ""),
        [_paged(seed, nodes, lengths, ROW, ROW, shared) for seed in _rotation(moved)],
        _both(verify_attention, scale=SCALE) | {"on mma": on_mma} | unpaged,
        moved,
        2 * nodes * HEADS * sum(lengths) * (ROW + LATENT),
        torch=partial(baselines.torch_attention, SCALE) if dense else None,
        flashinfer=partial(flashinfer_mla.attention, SCALE, LATENT),
    )


def _expanded_attention() -> Case:
    tokens = 2048
    context = 32_768
    head = 128
    length = context + tokens
    rotary = ROW - LATENT
    inputs = (
        _normal(0, (tokens // PAGE_SIZE, PAGE_SIZE, HEADS, head + rotary)),
        _normal(1, (length // PAGE_SIZE, PAGE_SIZE, ROW)),
        np.random.default_rng(0).permutation(length // PAGE_SIZE).astype(np.int32),
        np.int32(length),
        np.arange(context, length, PAGE_SIZE, dtype=np.int32),
        _normal(2, (HEADS, LATENT, head)) * LATENT**-0.5,
        _normal(3, (HEADS, head, LATENT)) * LATENT**-0.5,
    )
    attending = tokens * (context + tokens / 2) * (2 * head + rotary)
    return Case(
        f"expanded attention: {tokens} tokens, context {context}",
        [jax.device_put(inputs)],
        _both(expanded_attention, scale=SCALE),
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
    inputs = [(*paged(seed, width=2 * head_dim), depths) for seed in _rotation(moved)]
    name = f"grouped attention: batch 1, 8 nodes, context {context}"
    return Case(name, inputs, _both(grouped_attention) | {"on mma": on_mma}, moved)


@cache
def _expert_weights() -> tuple[Packed, ...]:
    def packed(seed: int, rows: int, columns: int) -> Packed:
        words = jax.random.bits(jax.random.key(seed, impl="rbg"), (EXPERTS, rows, columns // 8))
        scales = _normal(seed, (EXPERTS, rows, columns // 32)) * (columns**-0.5 / 4)
        return Packed(words.view(jnp.int32), scales)

    return packed(0, WIDTH, HIDDEN), packed(1, WIDTH, HIDDEN), packed(2, HIDDEN, WIDTH)


def _experts(tokens: int, *, crowded: bool = False) -> Case:
    """If `crowded`, the nth most popular expert is drawn in proportion to 1 / (n + 2)."""
    weights = _expert_weights()
    rng = np.random.default_rng(tokens)
    expert_bytes = sum(array.nbytes for array in jax.tree.leaves(weights)) / EXPERTS
    inputs = []
    touched = []
    for seed in _rotation(expert_bytes * min(tokens * PER_TOKEN, EXPERTS) / 2):
        rarity = rng.permutation(EXPERTS) + 3 if crowded else 1
        arrivals = rng.exponential(rarity, (tokens, EXPERTS))
        ids = arrivals.argsort()[:, :PER_TOKEN].astype(np.int32)
        routing = jax.device_put((ids, rng.random(ids.shape, np.float32)))
        inputs.append((_normal(seed, (tokens, HIDDEN)), *routing, *weights))
        touched.append(len(np.unique(ids)))
    return Case(
        f"experts: {tokens} token(s), {np.mean(touched):.0f} touched" + ", crowded" * crowded,
        inputs,
        _both(routed_experts),
        np.mean(touched) * expert_bytes,
        2 * tokens * PER_TOKEN * 3 * HIDDEN * WIDTH,
        torch=baselines.torch_experts,
    )


def _top_logits() -> Case:
    moved = 4 * DEPTH * VOCABULARY
    topk = 32
    inputs = [(_normal(seed, (DEPTH, VOCABULARY), jnp.float32),) for seed in _rotation(moved)]
    name = f"top {topk} and logsumexp"
    torch = partial(baselines.torch_top_logits, topk)
    return Case(name, inputs, _both(top_logits, topk=topk), moved, torch=torch)


def _build(batch: int, budget: int) -> Case:
    inputs = [jax.device_put(_candidates(seed, batch, budget)) for seed in range(8)]
    name = f"build: batch {batch}, budget {budget}"
    host = partial(baselines.heap_tree, budget)
    return Case(name, inputs, _both(build_tree, budget=budget), host=host)


def _accept(batch: int) -> Case:
    """The target always picks a node's first child, so the walks are as long as they get.

    There is one input, because XLA launches more kernels for a longer walk.
    """
    tree = build_tree(*jax.device_put(_candidates(0, batch, 31)), budget=31)
    ids, children = jax.device_get((tree.node_token_ids, tree.next_token))
    inputs: list[Inputs] = [(tree, jnp.asarray(np.take_along_axis(ids, children, 1)))]
    return Case(f"accept: batch {batch}, budget 31", inputs, _both(accept_tree))

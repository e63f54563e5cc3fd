"""The routed experts of one GPU's share of Kimi K2.6, out of eight."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from kdtree_jax.benchmarks.kernels import baselines
from kdtree_jax.benchmarks.kernels.case import Case, both, normal, rotation
from pallas_kernels.experts import Packed, routed_experts

HIDDEN = 7168
WIDTH = 256
EXPERTS = 384
PER_TOKEN = 8


def cases() -> Iterator[Callable[[], Case]]:
    weights = _expert_weights()
    for tokens in 1, 8, 32, 64, 256, 512, 1024, 2048, 8192:
        yield partial(_experts, weights, tokens)
    for tokens in 512, 8192:
        yield partial(_experts, weights, tokens, crowded=True)


def _expert_weights() -> tuple[Packed, ...]:
    def packed(seed: int, rows: int, columns: int) -> Packed:
        words = jax.random.bits(jax.random.key(seed, impl="rbg"), (EXPERTS, rows, columns // 8))
        scales = normal(seed, (EXPERTS, rows, columns // 32)) * (columns**-0.5 / 4)
        return Packed(words.view(jnp.int32), scales)

    return packed(0, WIDTH, HIDDEN), packed(1, WIDTH, HIDDEN), packed(2, HIDDEN, WIDTH)


def _experts(weights: tuple[Packed, ...], tokens: int, *, crowded: bool = False) -> Case:
    """If `crowded`, the nth most popular expert is drawn in proportion to 1 / (n + 2)."""
    rng = np.random.default_rng(tokens)
    expert_bytes = sum(array.nbytes for array in jax.tree.leaves(weights)) / EXPERTS
    inputs = []
    touched = []
    for seed in rotation(expert_bytes * min(tokens * PER_TOKEN, EXPERTS) / 2):
        rarity = rng.permutation(EXPERTS) + 3 if crowded else 1
        arrivals = rng.exponential(rarity, (tokens, EXPERTS))
        ids = arrivals.argsort()[:, :PER_TOKEN].astype(np.int32)
        routing = jax.device_put((ids, rng.random(ids.shape, np.float32)))
        inputs.append((normal(seed, (tokens, HIDDEN)), *routing, *weights))
        touched.append(len(np.unique(ids)))
    return Case(
        f"experts: {tokens} token(s), {np.mean(touched):.0f} touched" + ", crowded" * crowded,
        inputs,
        both(routed_experts),
        np.mean(touched) * expert_bytes,
        2 * tokens * PER_TOKEN * 3 * HIDDEN * WIDTH,
        torch=baselines.torch_experts,
    )

"""From a drafter's logits to the accepted path, at Kimi K2.6's vocabulary."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from kdtree_jax.benchmarks.kernels import baselines
from kdtree_jax.benchmarks.kernels.case import DEPTH, Case, Inputs, both, normal, rotation
from pallas_kernels import accept_tree, build_tree
from pallas_kernels.top_logits import top_logits

VOCABULARY = 163_840


def cases() -> Iterator[Callable[[], Case]]:
    yield _top_logits
    for budget in 31, 63:
        for batch in 1, 64:
            yield partial(_build, batch, budget)
    for batch in 1, 64:
        yield partial(_accept, batch)


def _candidates(seed: int, batch: int, topk: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    log_probs = -rng.exponential(0.7, (batch, DEPTH, topk)).cumsum(-1).astype(np.float32)
    token_ids = rng.random(log_probs.shape).argsort().astype(np.int32)
    return log_probs, token_ids, np.zeros(batch, np.int32)


def _top_logits() -> Case:
    moved = 4 * DEPTH * VOCABULARY
    topk = 32
    inputs = [(normal(seed, (DEPTH, VOCABULARY), jnp.float32),) for seed in rotation(moved)]
    name = f"top {topk} and logsumexp"
    torch = partial(baselines.torch_top_logits, topk)
    return Case(name, inputs, both(top_logits, topk=topk), moved, torch=torch)


def _build(batch: int, budget: int) -> Case:
    inputs = [jax.device_put(_candidates(seed, batch, budget)) for seed in range(8)]
    name = f"build: batch {batch}, budget {budget}"
    host = partial(baselines.heap_tree, budget)
    return Case(name, inputs, both(build_tree, budget=budget), host=host)


def _accept(batch: int) -> Case:
    """The target always picks a node's first child, so the walks are as long as they get.

    There is one input, because XLA launches more kernels for a longer walk.
    """
    tree = build_tree(*jax.device_put(_candidates(0, batch, 31)), budget=31)
    ids, children = jax.device_get((tree.node_token_ids, tree.next_token))
    inputs: list[Inputs] = [(tree, jnp.asarray(np.take_along_axis(ids, children, 1)))]
    return Case(f"accept: batch {batch}, budget 31", inputs, both(accept_tree))

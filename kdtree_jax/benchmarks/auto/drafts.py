"""The tree that a drafter would build at every position of an output, and what of it is right.

A seed gives the same output at any budget, so these are enough to replay any choice of trees.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from kdtree_jax.decode.loop import generate_tokens, prefill
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_cut import probabilities
from kdtree_jax.decode.weights import Caches, Weights
from pallas_kernels import Tree, build_tree


class Draft(NamedTuple):
    probabilities: Float32[np.ndarray, "Q"]
    path: list[int]  # the nodes that the target accepts, from the root


def record_drafts(
    weights: Weights, prompts: list[list[int]], max_tokens: int, temperature: float, budget: int
) -> list[list[Draft]]:
    """For each prompt, a draft at each output token but the last."""
    width = max(map(len, prompts))
    ids = np.array([prompt + [0] * (width - len(prompt)) for prompt in prompts])
    settings: Any = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 0.95}
    each = [SamplingParams(**settings, seed=seed, ignore_eos=True) for seed in range(len(prompts))]
    lengths = np.array(list(map(len, prompts)))
    outputs = generate_tokens(weights, ids, lengths, each, max_tokens=max_tokens, budget=0)[0]
    recorded = []
    for prompt, params, output in zip(prompts, each, outputs.tolist(), strict=True):
        tokens = np.array(prompt + output + [0] * (width - len(prompt)))
        roots = len(prompt) + np.arange(max_tokens - 1)
        trees, odds = jax.device_get(_trees(weights, tokens, roots, params, budget))
        paths = (_right_path(trees, at, output[at + 1 :]) for at in range(len(roots)))
        recorded.append(list(map(Draft, odds, paths)))
    return recorded


@partial(jax.jit, static_argnames="budget")
def _trees(
    weights: Weights,
    tokens: Int32[Array, "T"],
    roots: Int32[Array, "N"],
    params: SamplingParams,
    budget: int,
) -> tuple[Tree, Float32[Array, "N Q"]]:
    """Caches the whole text once. The drafter reads only what lies before each root."""
    length = jnp.array([len(tokens)])
    state = prefill(weights, tokens[None], length, params, max_model_len=len(tokens) + 1)

    def propose(weights: Weights, caches: Caches, inputs: Any) -> tuple[Caches, Any]:
        rows, roots = inputs

        def at(root: Array) -> Any:
            assert weights.drafter is not None
            history = caches.drafter, rows.page_table, rows.tokens, root[None]
            return weights.drafter.propose(weights.target, *history, budget, rows.sampler)

        return caches, jax.tree.map(lambda array: array[:, 0], jax.lax.map(at, roots))

    _, (log_probs, ids, links) = weights.run_sharded(propose, state.caches, (state.rows, roots))
    trees = build_tree(
        log_probs, ids, tokens[roots], budget=budget, child_rows=links, backend="xla"
    )
    return trees, probabilities(trees)


def _right_path(trees: Tree, row: int, following: list[int]) -> list[int]:
    path = [0]
    for token in following:
        right = (trees.parents[row] == path[-1]) & (trees.node_token_ids[row] == token)
        if not right.any():
            break
        path.append(int(right.argmax()))
    return path

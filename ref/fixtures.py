"""The seeded generator of tests/refs/*.kdtr. `python -m ref.fixtures FOLDER` writes them."""

import argparse
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

# Unlike Generator's, RandomState's streams are the same in every numpy release.
from numpy.random import RandomState

from ref import kdtr
from ref.accept import accept_tree
from ref.attention import grouped_attention, verify_attention
from ref.experts import route, routed_experts
from ref.fixture_values import Bundle, bfloat16_values, paged_cache, portable
from ref.fp8_fixtures import fp8_expanded_bundle, fp8_write_bundle, with_fp8_cache
from ref.fused_fixtures import (
    absorb_bundle,
    expanded_bundle,
    latent_bundle,
    norm_project_bundle,
    project_bundle,
    with_shared_expert,
    write_bundle,
)
from ref.top_logits import top_logits
from ref.tree import Tree, build_tree

VOCABULARY = 1000


def draft_candidates(
    rng: RandomState, batch: int, depth: int, topk: int, kind: str = "smooth"
) -> Bundle:
    """A drafter's output. `kind` is smooth, ties (dyadic values), flat or non_finite."""
    shape = (batch, depth, topk)
    gaps = {
        "ties": rng.randint(0, 3, shape) / 2,
        "flat": np.zeros(shape),
    }.get(kind, 2 * rng.random_sample(shape) ** 2)
    log_probs = -gaps.cumsum(-1).astype(np.float32)
    if kind == "non_finite":
        broken = rng.random_sample(shape) < 0.2
        log_probs[broken] = rng.choice([np.nan, np.inf, -np.inf], broken.sum())
        log_probs[0, 0, 0] = np.nan
    token_ids = [rng.permutation(VOCABULARY)[:topk] for _ in range(batch * depth)]
    return {
        "top_log_probs": log_probs,
        "top_token_ids": np.array(token_ids, np.int32).reshape(shape),
        "root_token_ids": rng.randint(0, VOCABULARY, batch).astype(np.int32),
    }


def tree_bundle(
    rng: RandomState, batch: int, depth: int, topk: int, budget: int, kind: str = "smooth"
) -> Bundle:
    inputs = draft_candidates(rng, batch, depth, topk, kind)
    tree = build_tree(budget=budget, **inputs)
    return {"meta": np.array([budget, depth, topk, batch], np.int32), **inputs, **tree._asdict()}


def conditioned_candidates(
    rng: RandomState, batch: int, depth: int, width: int, topk: int, kind: str = "smooth"
) -> Bundle:
    """One row for the root and `width` for each later position. A fifth have no children."""
    positions = np.repeat(np.arange(depth), [1] + [width] * (depth - 1))[:, None]
    inputs = draft_candidates(rng, batch, len(positions), topk, kind)
    shape = inputs["top_token_ids"].shape
    child_rows = 1 + positions * width + rng.randint(0, width, shape)
    is_leaf = (positions == depth - 1) | (rng.random_sample(shape) < 0.2)
    return {**inputs, "child_rows": np.where(is_leaf, -1, child_rows).astype(np.int32)}


def conditioned_bundle(
    rng: RandomState, batch: int, depth: int, width: int, topk: int, budget: int, kind: str
) -> Bundle:
    inputs = conditioned_candidates(rng, batch, depth, width, topk, kind)
    meta = np.array([budget, *inputs["child_rows"].shape[1:], batch], np.int32)
    return {"meta": meta, **inputs, **build_tree(budget=budget, **inputs)._asdict()}


def tree_of(bundle: Bundle) -> Tree:
    return Tree(*(bundle[field] for field in Tree._fields))


def accept_bundle(rng: RandomState, hit_rate: float, *tree_shape: int) -> Bundle:
    """After each node the target picks one of its children, with probability `hit_rate`."""
    bundle = tree_bundle(rng, *tree_shape)  # type: ignore[arg-type]
    tree = tree_of(bundle)
    chosen = np.empty_like(tree.parents)
    for request, node in np.ndindex(*chosen.shape):
        token_ids, is_child = tree.node_token_ids[request], tree.parents[request] == node
        hit = is_child.any() and rng.random_sample() < hit_rate
        # A miss is a token from elsewhere in the tree, to catch a walk that ignores structure.
        decoys = np.setdiff1d([*token_ids[: tree.actual[request]], 0], token_ids[is_child])
        chosen[request, node] = rng.choice(token_ids[is_child] if hit else decoys)
    return {**bundle, "target_token_ids": chosen, **accept_tree(tree, chosen)._asdict()}


def verify_bundle(
    rng: RandomState,
    lengths: list[int],
    budget: int,
    heads: int,
    value_dim: int,
    depth: int = 7,
    topk: int = 4,
    prefixes: Sequence[str] = (),
) -> Bundle:
    batch, width = len(lengths), value_dim + 64
    inputs = {
        "q": bfloat16_values(rng, batch, budget + 1, heads, width),
        "tree_kv": bfloat16_values(rng, batch, budget + 1, width),
        **paged_cache(rng, lengths, width, prefixes),
        "visibility": tree_bundle(rng, batch, depth, topk, budget)["visibility"],
    }
    scale = 1.5 / np.sqrt(width)
    out = verify_attention(scale=scale, value_dim=value_dim, **inputs)
    return {**inputs, "scale": np.array(scale), "out": portable(out)}


def fp8_verify_bundle(rng: RandomState, lengths: list[int], *sizes: int) -> Bundle:
    return with_fp8_cache(rng, verify_bundle(rng, lengths, *sizes))  # type: ignore[arg-type]


def grouped_bundle(
    rng: RandomState, lengths: list[int], kv_heads: int, head_dim: int, window: int | None
) -> Bundle:
    batch, width = len(lengths), 2 * kv_heads * head_dim
    tree = tree_bundle(rng, batch, depth=7, topk=2, budget=8)
    inputs = {
        "q": bfloat16_values(rng, batch, 9, 4, head_dim),
        "new_kv": bfloat16_values(rng, batch, 9, width),
        **paged_cache(rng, lengths, width),
        "visibility": tree["visibility"],
        "depths": tree["node_depths"],
    }
    out = grouped_attention(window=window, **inputs)
    return {**inputs, "window": np.array(window or 0, np.int32), "out": portable(out)}


def experts_bundle(
    rng: RandomState, tokens: int, per_token: int, experts: int, hidden: int, width: int
) -> Bundle:
    """Token 1 is padding. An expert that no token chose has NaN scales, and expert 0 is one."""
    expert_ids = 1 + np.array([rng.permutation(experts - 1)[:per_token] for _ in range(tokens)])
    expert_ids[1:2] = -1
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    stacked: Bundle = {}
    for name, (rows, columns) in shapes.items():
        words = rng.randint(-(2**31), 2**31, (experts, rows, columns // 8)).astype(np.int32)
        scales = (rng.randint(-100, 101, (experts, rows, columns // 32)) / 2**12).astype(np.float16)
        scales[np.setdiff1d(np.arange(experts), expert_ids)] = np.nan
        stacked |= {f"{name}_proj.weight_packed": words, f"{name}_proj.weight_scale": scales}
    inputs = {
        "x": bfloat16_values(rng, tokens, hidden),
        "expert_ids": expert_ids.astype(np.int32),
        "routing_weights": (0.25 + rng.random_sample((tokens, per_token))).astype(np.float32),
    }
    return {**inputs, **stacked, "out": portable(routed_experts(stacked=stacked, **inputs))}


def all_experts_bundle(rng: RandomState, shared: int, *sizes: int) -> Bundle:
    return with_shared_expert(rng, experts_bundle(rng, *sizes), shared)


def route_bundle(rng: RandomState, tokens: int, experts: int, topk: int, normalize: bool) -> Bundle:
    """Token 1 is padding. Scores plus biases have both signs, and many exact ties."""
    logits = (rng.randint(-8, 9, (tokens, experts)) / 4 + 1 / 8).astype(np.float32)
    bias = (rng.randint(-8, 0, (1, experts)) / 8).astype(np.float32)
    live = np.arange(tokens) != 1
    expert_ids, weights = route(logits, bias, live, topk, normalize, 2.827)
    inputs = {"logits": logits, "bias": bias, "live": live}
    settings = {"normalize": np.array(normalize), "scaling": np.array(2.827)}
    return {**inputs, **settings, "expert_ids": expert_ids, "weights": portable(weights)}


def top_bundle(rng: RandomState, rows: int, columns: int, topk: int, kind: str) -> Bundle:
    """`kind` is smooth, ties or non_finite."""
    logits: np.ndarray = (8 * rng.random_sample((rows, columns)) - 6).astype(np.float32)
    if kind == "ties":
        logits = np.round(logits * 4 ** np.arange(rows, dtype=np.float32)[:, None] / 16) / 64
    if kind == "non_finite":
        logits[0, 3:], logits[1], logits[2, ::2], logits[3, -5] = -np.inf, np.nan, np.nan, np.inf
    values, top_columns, log_totals = top_logits(logits, topk)
    outputs = {"values": values, "columns": top_columns, "log_totals": portable(log_totals)}
    return {"logits": logits, **outputs}


def _recipe(make: Callable[..., Bundle], *arguments: object) -> Callable[[RandomState], Bundle]:
    return lambda rng: make(rng, *arguments)


_tree, _accept = partial(_recipe, tree_bundle), partial(_recipe, accept_bundle)
_verify, _grouped = partial(_recipe, verify_bundle), partial(_recipe, grouped_bundle)
_conditioned = partial(_recipe, conditioned_bundle)
_experts, _top = partial(_recipe, experts_bundle), partial(_recipe, top_bundle)

RECIPES = {
    # batch, depth, topk, budget
    "tree_default": _tree(6, 7, 4, 8),
    "tree_mid": _tree(4, 7, 4, 16),
    "tree_wide": _tree(4, 7, 8, 32),
    "tree_underfull": _tree(2, 2, 2, 8),
    "tree_chain": _tree(3, 7, 1, 7),
    "tree_budget64": _tree(2, 15, 16, 64),
    "tree_batch64": _tree(64, 7, 4, 15),
    "tree_ties": _tree(6, 7, 4, 32, "ties"),
    "tree_flat": _tree(1, 5, 3, 31, "flat"),
    "tree_non_finite": _tree(6, 7, 4, 16, "non_finite"),
    "tree_root_only": _tree(3, 7, 4, 0),
    "tree_star": _tree(2, 1, 40, 33),
    "tree_depth31": _tree(2, 31, 1, 33),
    "tree_budget512": _tree(1, 31, 64, 512, "ties"),
    # batch, depth, rows a position, topk, budget
    "conditioned_default": _conditioned(4, 7, 7, 7, 7, "smooth"),
    "conditioned_chain": _conditioned(4, 7, 1, 1, 7, "smooth"),
    "conditioned_ties": _conditioned(3, 5, 4, 4, 33, "ties"),
    "conditioned_non_finite": _conditioned(6, 5, 4, 4, 16, "non_finite"),
    "conditioned_many_rows": _conditioned(2, 4, 700, 2, 15, "smooth"),
    # hit rate, batch, depth, topk, budget
    "accept_default": _accept(0.8, 6, 7, 4, 8),
    "accept_all": _accept(1.0, 4, 7, 4, 16),
    "accept_none": _accept(0.0, 4, 7, 4, 16),
    "accept_chain": _accept(1.0, 2, 31, 1, 31),
    "accept_underfull": _accept(0.9, 4, 2, 2, 8),
    "accept_root_only": _accept(1.0, 3, 7, 4, 0),
    "accept_batch64": _accept(0.8, 64, 7, 4, 15),
    "accept_budget128": _accept(0.95, 2, 15, 16, 128),
    # lengths, budget, heads, value_dim
    "verify_kimi": _verify([130], 7, 8, 512),
    "verify_kimi_ragged": _verify([0, 65], 8, 2, 512),
    "verify_plain": _verify([1, 64, 100], 0, 8, 128),
    "verify_page_edges": _verify([63, 64, 65, 128], 15, 1, 128),
    "verify_split": _verify([900, 3], 8, 2, 64),
    "verify_two_tiles": _verify([40], 70, 2, 128),
    "verify_underfull": _verify([5, 70], 8, 2, 128, 2, 2),
    # as above, then depth, topk and the prefixes that are shared
    "verify_shared_plain": _verify(
        [200, 130, 70, 256, 128, 100], 0, 8, 64, 7, 4, ["aaa", "bb", "", "aaab", "bb", "aa"]
    ),
    "verify_shared_tree": _verify([130, 192, 140], 2, 8, 64, 7, 4, ["aa", "aaa", "aa"]),
    # lengths, kv_heads, head_dim, window
    "grouped_full": _grouped([0, 70], 2, 64, None),
    "grouped_window": _grouped([500, 20], 1, 64, 100),
    "grouped_narrow_window": _grouped([66], 2, 128, 3),
    # tokens, experts a token, experts, hidden, width
    "experts_one_token": _experts(1, 2, 3, 512, 128),
    "experts_few": _experts(3, 2, 6, 128, 128),
    "experts_tree": _experts(11, 2, 4, 128, 256),
    "experts_crowded": _experts(45, 2, 4, 256, 128),
    "experts_staged": _experts(21, 2, 3, 256, 256),
    # the shared expert's width, then as above
    "all_experts_one_token": _recipe(all_experts_bundle, 128, 1, 5, 7, 128, 256),
    "all_experts_tree": _recipe(all_experts_bundle, 128, 9, 2, 4, 128, 128),
    # tokens, experts, topk, normalize
    "route_kimi": _recipe(route_bundle, 4, 384, 8, True),
    "route_small": _recipe(route_bundle, 5, 6, 3, False),
    # tokens, inputs, outputs, ffn, update
    "norm_one_token": _recipe(norm_project_bundle, 1, 1024, 32, 0, True),
    "norm_wide_input": _recipe(norm_project_bundle, 5, 384, 48, 0, False),
    "norm_router": _recipe(norm_project_bundle, 11, 256, 32, 32, True),
    "norm_gated": _recipe(norm_project_bundle, 33, 128, 0, 32, True),
    "wide_norm_router": _recipe(norm_project_bundle, 24, 256, 32, 32, True),
    "wide_norm_input": _recipe(norm_project_bundle, 72, 128, 64, 0, False),
    # tokens, inputs, outputs, experts a token
    "project_plain": _recipe(project_bundle, 8, 512, 64, 0),
    "project_terms": _recipe(project_bundle, 19, 128, 64, 3),
    "project_groups": _recipe(project_bundle, 43, 128, 64, 2),
    "wide_project": _recipe(project_bundle, 24, 1280, 32, 0),
    # batch, nodes, heads, rank, interleaved, the queries' rank
    "absorb_tree": _recipe(absorb_bundle, 2, 5, 2, 128, True),
    "absorb_halves": _recipe(absorb_bundle, 1, 1, 1, 256, False),
    "absorb_groups": _recipe(absorb_bundle, 3, 7, 1, 128, True),
    "absorb_low_rank": _recipe(absorb_bundle, 1, 11, 2, 512, True, 128),
    "absorb_low_rank_halves": _recipe(absorb_bundle, 1, 1, 1, 128, False, 128),
    # lengths, nodes, heads, rank, value_dim, shared prefixes
    "latent_plain": _recipe(latent_bundle, [400], 1, 2, 256, 32),
    "latent_ragged": _recipe(latent_bundle, [0, 330, 70], 7, 2, 128, 32),
    "latent_shared": _recipe(latent_bundle, [200, 9, 192], 1, 2, 128, 32, ["aaa", "", "aaa"]),
    # length, starts, heads, rank
    "expanded_tiles": _recipe(expanded_bundle, 400, [-1, 0, 320, 384], 1, 128),
    # layers, width, tokens
    "write_latent": _recipe(write_bundle, 5, 576, 8),
    "write_wide": _recipe(write_bundle, 2, 1040, 1),
    # as for verify, expanded and write, but with the latent's width in place of an entry's
    "fp8_verify_kimi": _recipe(fp8_verify_bundle, [130], 7, 8, 512),
    "fp8_verify_ragged": _recipe(fp8_verify_bundle, [0, 200, 65], 8, 2, 128),
    "fp8_expanded_tiles": _recipe(fp8_expanded_bundle, 150, [64, 128], 1, 128),
    "fp8_write_latent": _recipe(fp8_write_bundle, 3, 512, 8),
    # rows, columns, topk
    "top_smooth": _top(2, 20_480, 15, "smooth"),
    "top_ties": _top(3, 1000, 40, "ties"),
    "top_non_finite": _top(4, 100, 8, "non_finite"),
}


def generate(name: str) -> Bundle:
    return RECIPES[name](RandomState(zlib.crc32(name.encode())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in RECIPES:
        kdtr.write(folder / f"{name}.kdtr", generate(name))


if __name__ == "__main__":
    main()

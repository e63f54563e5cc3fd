"""Finds the ops that a model calls, and one device's shapes for each, by tracing it."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh

from kdtree_jax.decode.packed_prefill import Tiles, prefill_tiles
from kdtree_jax.decode.prefill import GPU_PREFILL_CHUNK
from kdtree_jax.decode.round import run_round
from kdtree_jax.decode.state import DecodeState, new_rows
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from kdtree_jax.sharding import MESH_AXIS
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.recording import OpCall, recording

_PAGES = 64  # of a context and of the cache: enough for attention to split it
_AUTO_BUDGET = 7  # the smallest tree that `auto` uses
_TREE_BATCH = 4

_integers = partial(jnp.zeros, dtype=jnp.int32)


def op_calls(blueprint: Blueprint, options: Options) -> list[OpCall]:
    """Those of a plain round, a round with trees and the largest prefill pass.

    The kernels choose their tiles by the number of tokens, and these are few, some and many.
    The devices need not be here.
    """
    mesh: Any = AbstractMesh((blueprint.target.runtime.shards,), (MESH_AXIS,), (AxisType.Auto,))
    budget = _AUTO_BUDGET if isinstance(options.tree_budget, str) else options.tree_budget
    vocab_size = blueprint.target.config.vocab_size

    def run(declared: Weights, caches: Caches) -> None:
        weights = prepare_weights(declared, mesh)
        for batch, nodes in (1, 0), (min(_TREE_BATCH, options.max_num_seqs), budget):
            rows = new_rows(
                tokens=_integers((batch, _PAGES * PAGE_SIZE)),
                prompt_lengths=_integers(batch),
                max_tokens=_integers(batch),
                stops=jnp.zeros((batch, vocab_size), bool),
                page_table=_integers((batch, _PAGES)),
            )
            shape = TreeShape.fit(nodes, options.draft_topk, blueprint.drafter, vocab_size)
            run_round(weights, DecodeState(caches, rows), shape)
        count = GPU_PREFILL_CHUNK // PAGE_SIZE
        tiles = Tiles(_integers((count, PAGE_SIZE)), _integers(count), _integers((count, _PAGES)))
        prefill_tiles(weights, caches, tiles)

    with recording() as calls:
        jax.eval_shape(
            run, Weights(blueprint.target, blueprint.drafter, mesh, ()), _caches(blueprint)
        )
    return list({_kind(call, index): call for index, call in enumerate(calls)}.values())


def _kind(call: OpCall, index: int) -> Hashable:
    """Only the last call of a kind is kept, since each takes about a second to lower.

    A third of the calls are `norm_project`'s, and many differ only in their matrices' sizes.
    """
    if call.op.__name__ != "norm_project":
        return index
    return tuple(call.arrays), call.arrays["x"].shape[0]


def _caches(blueprint: Blueprint) -> Caches:
    """Shapes alone. Allocating takes a real mesh, even in a trace."""
    runtime = blueprint.target.runtime
    pages = _PAGES * (runtime.shards if runtime.splits_cache else 1)
    mesh = Mesh(jax.local_devices()[:1], (MESH_AXIS,))
    weights = Weights(blueprint.target, blueprint.drafter, mesh, ())
    caches = jax.eval_shape(partial(weights.allocate_caches, pages))
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), caches)

"""The steps that gather pages into a block for the host, and that put a block's pages back.

A block is one array of bits, with the target's and the drafter's pages of every layer. Each device
has a row of it: what it alone caches, and an equal part of the latent. So the latent is stored
once, and a page may return to any place in a split cache.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int32, Shaped, UInt

from kdtree_jax.decode.weights import Caches, Weights, cache_layouts
from kdtree_jax.layers.cache import NO_PAGE, Cache, CacheLayout
from kdtree_jax.layers.context_parallel import own_pages
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.runner.step import Limits, Needs, State, Step
from kdtree_jax.sharding import MESH_AXIS, REPLICATED, device_zeros

BLOCK_SPEC = PartitionSpec(MESH_AXIS)
Pages = Int32[Array, "block_pages"]
Block = UInt[Array, "shards words"]


@dataclass(frozen=True)
class _BlockStep(Step):
    block_pages: int
    needs = Needs.DRAFTER

    def inputs(self, pages: dict[int, int]) -> Int32[Any, "block_pages"]:
        """`pages` are by their places in the block."""
        return np.array([pages.get(place, NO_PAGE) for place in range(self.block_pages)], np.int32)

    def idle_inputs(self, limits: Limits) -> tuple[Any]:
        return (self.inputs({}),)


@dataclass(frozen=True)
class SaveStep(_BlockStep):
    reads = "target_cache", "drafter_cache"
    report_spec = BLOCK_SPEC

    def __call__(self, weights: Weights, state: State, inputs: tuple[Pages]) -> tuple[State, Block]:
        return state, weights.read_sharded(_save, state.caches, *inputs, out_specs=BLOCK_SPEC)


@dataclass(frozen=True)
class LoadStep(_BlockStep):
    reads = ("block",)
    writes = "target_cache", "drafter_cache"

    def __call__(self, weights: Weights, state: State, inputs: tuple[Pages]) -> tuple[State, Pages]:
        """Its report only gives the host something to wait for."""
        [pages] = inputs
        specs = BLOCK_SPEC, REPLICATED
        caches, _ = weights.run_sharded(_load, state.caches, (state.block, pages), in_specs=specs)
        return state.with_caches(caches), pages


def empty_block(weights: Weights, state: State, block_pages: int) -> Block:
    step = SaveStep(block_pages)
    _, block = jax.eval_shape(step, weights, state, (step.inputs({}),))
    return device_zeros(block.shape, block.dtype, NamedSharding(weights.mesh, BLOCK_SPEC))


def _save(weights: Weights, caches: Caches, pages: Pages) -> Block:
    runtime = weights.target.runtime
    word = _narrowest_word(caches)
    shares = []
    for cache, layout in zip(caches, cache_layouts(weights.target, weights.drafter), strict=True):
        own = own_pages(pages, runtime) if layout.splits_pages else pages
        parts = [
            _in_parts(leaf.at[own].get(mode="fill", fill_value=0), word, _parts(layout, runtime))
            for leaf in jax.tree.leaves(cache)
        ]
        if layout.splits_pages:  # all but a page's owner send zeros
            shares.append(runtime.all_to_all(jnp.concatenate(parts, 1)).max(0))
        else:
            shares += [each[runtime.shard_index() % len(each)] for each in parts]
    return jnp.concatenate(shares)[None]


def _load(weights: Weights, caches: Caches, inputs: tuple[Block, Pages]) -> tuple[Caches, None]:
    [words], pages = inputs
    runtime = weights.target.runtime
    filled = []
    for cache, layout in zip(caches, cache_layouts(weights.target, weights.drafter), strict=True):
        own = own_pages(pages, runtime) if layout.splits_pages else pages
        cache, words = _fill(cache, own, words, _parts(layout, runtime), runtime)
        filled.append(cache)
    return Caches(*filled), None


def _fill(
    cache: Cache, pages: Pages, words: UInt[Array, "words"], parts: int, runtime: Runtime
) -> tuple[Cache, UInt[Array, "rest"]]:
    """Fills one model's pages from the first of the words. Returns the other words too."""
    leaves, structure = jax.tree.flatten(cache)
    if not leaves:
        return cache, words
    sizes = [len(pages) * leaf[0].nbytes // words.itemsize for leaf in leaves]
    ends = np.cumsum([-(-size // parts) for size in sizes])
    share, rest = jnp.split(words, ends[-1:])
    whole = runtime.all_gather(share) if parts > 1 else share[None]
    filled = []
    for leaf, size, bits in zip(leaves, sizes, jnp.split(whole, ends[:-1], 1), strict=True):
        contents = bits.ravel()[:size].view(leaf.dtype).reshape(len(pages), *leaf.shape[1:])
        filled.append(leaf.at[pages].set(contents, mode="drop", unique_indices=True))
    return jax.tree.unflatten(structure, filled), rest


def _parts(layout: CacheLayout, runtime: Runtime) -> int:
    """How many devices share the storing of what one of them caches."""
    return runtime.shards if layout.axis is None else 1


def _narrowest_word(caches: Caches) -> Any:
    return jnp.dtype(f"uint{8 * min(leaf.itemsize for leaf in jax.tree.leaves(caches))}")


def _in_parts(contents: Shaped[Array, "..."], word: Any, parts: int) -> UInt[Array, "parts words"]:
    bits = lax.bitcast_convert_type(contents, word).ravel()
    return jnp.pad(bits, (0, -len(bits) % parts)).reshape(parts, -1)

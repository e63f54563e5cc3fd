"""Seeded drafts and routing, and finite tokens, for a model whose own values mean nothing.

Each stand-in still depends on the real module's result, so the compiler can drop none of the work.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int32, Shaped

from kdtree_jax.decode.weights import Weights
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dflash2 import DFlash2
from kdtree_jax.drafters.dspark import DSpark
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.layers.embed_head import Head
from kdtree_jax.layers.moe import MoE, MoEConfig, Router
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels.experts.packing import NO_EXPERT


def uniform_routing(config: MoEConfig, tokens: int) -> np.ndarray:
    """[T, k] expert ids. Of several draws, the one whose count of experts is the most typical."""
    draws = np.random.default_rng(0).random((16, tokens, config.experts)).argsort()
    draws = draws[..., : config.experts_per_token].astype(np.int32)
    return min(draws, key=lambda ids: abs(len(np.unique(ids)) - expected_experts(config, tokens)))


def expected_experts(config: MoEConfig, tokens: int) -> float:
    return config.experts * (1 - (1 - config.experts_per_token / config.experts) ** tokens)


def count_experts(weights: Weights, tokens: int) -> int:
    """The distinct experts that each layer reads. It must be about what chance gives."""
    for block in moe_blocks(weights.target)[:1]:
        count = len(np.unique(uniform_routing(block.gate.config, tokens)))
        if abs(count - (expected := expected_experts(block.gate.config, tokens))) > max(
            expected / 20, 0.5
        ):
            raise RuntimeError(f"{tokens} tokens read {count} experts, not about {expected:.0f}")
        return count
    return 0


class _UniformRouter(Router):
    def choose(
        self, logits: Float32[Array, "T experts"], live: Bool[Array, "T"]
    ) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
        _, weights = super().choose(logits, live)
        # The weights keep the real choice alive. All layers share these ids.
        return jnp.where(live[:, None], uniform_routing(self.config, len(live)), NO_EXPERT), weights


class _SeededDFlash(DFlash):
    def propose(self, *arguments: Any) -> Proposal:
        log_probs, token_ids, child_rows = super().propose(*arguments)
        rng = np.random.default_rng(0)
        never = jnp.isnan(self.norm.weight[0])
        seeded = -rng.exponential(0.7, log_probs.shape).cumsum(-1).astype(np.float32)
        seeded_ids = rng.permutation(token_ids.size).reshape(token_ids.shape).astype(np.int32)
        log_probs = jnp.where(never, log_probs, seeded)
        return Proposal(log_probs, jnp.where(never, token_ids, seeded_ids), child_rows)


class _SeededDSpark(_SeededDFlash, DSpark):
    pass


class _SeededDFlash2(_SeededDFlash, DFlash2):
    pass


class _FiniteHead(Head):
    def __call__(self, x: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]:
        return jnp.nan_to_num(super().__call__(x))


class _RankZero(Runtime):
    def all_gather(self, local: Shaped[Array, "*shape"]) -> Shaped[Array, "shards *shape"]:
        """Every rank seems to hold this one's candidates, so that rows keep running."""
        gathered = super().all_gather(local)
        never = self.shard_index() > 0
        return jnp.where(never, gathered, local)


def with_seeded_choices(weights: Weights) -> Weights:
    drafters = {DFlash: _SeededDFlash, DSpark: _SeededDSpark, DFlash2: _SeededDFlash2}
    stand_ins = {Router: _UniformRouter, Head: _FiniteHead, **drafters}
    seeded: Any = with_stand_ins(weights, stand_ins)
    seeded.target.runtime = _RankZero(**asdict(seeded.target.runtime))
    return seeded


def with_stand_ins(weights: Weights, subclasses: Mapping[Any, type]) -> Weights:
    """The same arrays, in copies of the models whose modules have become their `subclasses`."""
    originals: Any = weights.target, weights.drafter
    target, drafter = nnx.clone(originals)
    for model in target, drafter:
        for _, module in list(nnx.iter_modules(model)):
            object.__setattr__(module, "__class__", subclasses.get(type(module), type(module)))
    return replace(weights, target=target, drafter=drafter)


def moe_blocks(model: Any) -> list[MoE]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, MoE)]

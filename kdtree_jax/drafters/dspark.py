"""The DSpark drafter: DFlash, and a low-rank table that biases each logit by the token before."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.dflash import DFlash, Noise
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dflash_variants import holder_of, is_set, names_dspark
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.fields import Fields
from kdtree_jax.layers.embed_head import Head
from kdtree_jax.layers.linear import Linear
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.targets.protocol import Target
from pallas_kernels.trees import PAD

USUAL_MARKOV_RANK = 256


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    markov_rank: int

    @classmethod
    def describes(cls, config: Fields) -> bool:
        """With a rank of 0, a DSpark checkpoint is DFlash."""
        if "markov_rank" in holder_of("markov_rank", config):
            return is_set("markov_rank", config)
        return names_dspark(config) or config.values.get("speculators_model_type") == "dspark"

    @classmethod
    def own_fields(cls, config: Fields) -> dict[str, Any]:
        holder_of("markov_head_type", config).only("markov_head_type", "vanilla")
        rank = holder_of("markov_rank", config).integer("markov_rank", USUAL_MARKOV_RANK)
        return {"markov_rank": rank}


class MarkovHead(nnx.Module):
    def __init__(self, config: DSparkConfig, runtime: Runtime) -> None:
        # Every device has this table whole, which spares an all-reduce at each position.
        self.markov_w1 = Linear(config.markov_rank, config.vocab_size, runtime.dtype)
        self.markov_w2 = Head(config.draft_vocab_size, config.markov_rank, runtime)

    def __call__(self, previous: Int32[Array, "*shape"]) -> Float32[Array, "*shape vocab_shard"]:
        """`previous` are the target's ids, and the bias is over the draft vocabulary."""
        return self.markov_w2(jnp.take(self.markov_w1.weight[...], previous, 0, mode="clip"))


class DSpark(DFlash):
    def __init__(self, config: DSparkConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.markov_head = MarkovHead(config, runtime)

    def rank(
        self,
        target: Target,
        states: Float[Array, "B D hidden"],
        anchors: Int32[Array, "B"],
        topk: int,
        noise: Noise,
    ) -> Proposal:
        """A beam search: each position scores the whole vocabulary after the K likeliest paths.

        A tree of K nodes has no others at any depth, so the beam holds the best such tree. With
        K = 1 it is the greedy chain. Ranking by the backbone's logits alone would miss both.
        """
        base = self.draft_logits(target, states) + noise
        batch = len(anchors)
        previous = anchors[:, None]
        path_log_probs = jnp.zeros(previous.shape, jnp.float32)
        rows = 0
        positions = []
        for position in range(self.depth):
            logits = base[:, position, None] + self.markov_head(previous)
            log_probs, token_ids = self.top_tokens(logits, topk)
            rows += previous.shape[1]
            child_rows = jnp.full_like(token_ids, PAD)
            if position + 1 < self.depth:
                paths = (path_log_probs[..., None] + log_probs).reshape(batch, -1)
                paths = jnp.where(paths < jnp.inf, paths, -jnp.inf)  # NaN would sort first
                path_log_probs, kept = lax.top_k(paths, min(topk, paths.shape[1]))
                previous = jnp.take_along_axis(token_ids.reshape(batch, -1), kept, 1)
                child_rows = _rows_of(kept, paths.shape[1], first=rows).reshape(token_ids.shape)
            positions.append((log_probs, token_ids, child_rows))
        return Proposal(*(jnp.concatenate(table, 1) for table in zip(*positions, strict=True)))

    def logits_after(
        self,
        target: Target,
        states: Float[Array, "*shape hidden"],
        previous: Int32[Array, "*shape"],
    ) -> tuple[Float32[Array, "*shape vocab"], ...]:
        return (self.draft_logits(target, states) + self.markov_head(previous),)


def _rows_of(kept: Int32[Array, "B K"], paths: int, first: int) -> Int32[Array, "B paths"]:
    """The kept paths get rows in order from `first`, and the others none."""
    rows = first + lax.iota(jnp.int32, kept.shape[1])
    is_kept = lax.iota(jnp.int32, paths)[:, None] == kept[:, None]
    return jnp.where(is_kept, rows, PAD).max(-1)

"""A drafter with no weights: it proposes what followed earlier occurrences of the newest tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.layers.cache import Cache, CacheLayout
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.sampler import Sampler
from kdtree_jax.targets.protocol import Target
from pallas_kernels.trees import PAD

NGRAM = "ngram"
# A match of n tokens casts n^2 votes, and this many go to "something else". So a lone match of
# 1, 2, 4 or 8 tokens is trusted with probability 0.17, 0.44, 0.76 or 0.93.
_DISSENT = 5


@dataclass(frozen=True)
class NgramConfig:
    depth: int = 31
    span: int = 8192  # the newest tokens that are searched; it bounds the cost
    longest_match: int = 16
    voters: int = 8  # occurrences that count: the longest matches, and then the most recent
    max_positions = None  # it works at any position

    def split_sizes(self) -> dict[str, int]:
        return {}


class Ngram(nnx.Module):
    """Every shard has the whole history, so it needs no collective."""

    def __init__(self, config: NgramConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.depth = config.depth
        self.tap_ids: tuple[int, ...] = ()

    def propose(
        self,
        target: Target,
        cache: Cache,
        page_table: Int32[Array, "B P"],
        tokens: Int32[Array, "B max_model_len"],
        lengths: Int32[Array, "B"],
        topk: int,
        sampler: Sampler | None = None,
    ) -> Proposal:
        """Ranks that no occurrence fills have log-probability -inf and id -1."""
        span = min(self.config.span, tokens.shape[1])
        positions = lengths[:, None] + jnp.arange(1 - span, 1, dtype=jnp.int32)
        history = jnp.take_along_axis(tokens, positions, 1, mode="clip")
        history = jnp.where(positions >= 0, history, PAD)
        matched, ends = self._occurrences(history)
        # A continuation that reaches the history's end repeats, as a loop in the text would.
        ahead = jnp.arange(self.depth, dtype=jnp.int32)[:, None] % (span - 1 - ends[:, None])
        ids = jnp.take_along_axis(history[:, None], ends[:, None] + 1 + ahead, 2, mode="clip")

        shares, order = lax.top_k(_vote(ids, matched), min(topk, ids.shape[-1]))
        ids = jnp.where(shares > 0, jnp.take_along_axis(ids, order, -1), PAD)
        unfilled = (0, 0), (0, 0), (0, topk - ids.shape[-1])
        log_probs = jnp.log(jnp.pad(shares, unfilled))
        return Proposal(log_probs, jnp.pad(ids, unfilled, constant_values=PAD))

    def _occurrences(
        self, history: Int32[Array, "B span"]
    ) -> tuple[Int32[Array, "B voters"], Int32[Array, "B voters"]]:
        """The best earlier matches of the history's end: their lengths and where they end."""
        longest = self.config.longest_match
        places = history.shape[1] - 1
        padded = jnp.pad(history, ((0, 0), (longest, 0)), constant_values=PAD)
        matched = jnp.zeros((len(history), places), jnp.int32)
        for back in range(longest):
            same = padded[:, longest - back : -1 - back] == padded[:, -1 - back, None]
            matched += same & (matched == back)
        # Floats hold these keys exactly, and XLA's fast top-k kernels take only floats.
        keys = (matched * places + jnp.arange(places, dtype=jnp.int32)).astype(jnp.float32)
        keys, ends = lax.top_k(keys, min(self.config.voters, places))
        return keys.astype(jnp.int32) // places, ends

    def context_kv(
        self, taps: Sequence[Float[Array, "B N hidden"]], positions: Int32[Array, "B N"]
    ) -> tuple[Float[Array, "B N width"], ...]:
        return ()

    def cache_layout(self) -> CacheLayout:
        return CacheLayout(layers=0, width=0, dtype=self.runtime.dtype)

    def kernel_backends(self) -> dict[str, str]:
        return {}


def _vote(
    ids: Int32[Array, "B D voters"], matched: Int32[Array, "B voters"]
) -> Float32[Array, "B D voters"]:
    """Each token's probability, at its first voter; its other voters get 0.

    The builder multiplies along a path, so a position is scored as if the leading continuation
    held up to it. Voters that left it have dropped out, and the others' matches have grown.
    """
    depth, voter = (jnp.arange(size, dtype=jnp.int32) for size in ids.shape[1:])
    agree = ids[..., None] == ids[..., None, :]
    leader = (agree[:, 0] * matched[:, None] ** 2).sum(-1).argmax(-1)
    follows = ids == jnp.take_along_axis(ids, leader[:, None, None], 2)
    leaves_at = jnp.where(follows, len(depth), depth[:, None]).min(1, keepdims=True)
    voting = (matched[:, None] > 0) & (depth[:, None] <= leaves_at)
    votes = jnp.where(voting, (matched[:, None] + depth[:, None]) ** 2, 0).astype(jnp.float32)
    repeats = (agree & (voter < voter[:, None])).any(-1)
    tally = jnp.where(repeats, 0, jnp.where(agree, votes[..., None, :], 0).sum(-1))
    return tally / (votes.sum(-1, keepdims=True) + _DISSENT)

"""Draws tokens from logits that are split over devices, with no sort and no gather of them.

A draw is the argmax of the tempered logits plus Gumbel noise. The noise is a hash of the seed, the
position and the token id, so it is the same in any batch, at any node and on any shard.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from kdtree_jax.layers.runtime import Runtime

_DIGIT_BITS = 8  # a threshold takes 32 / 8 histograms, each with one all-reduce
_BINS = 1 << _DIGIT_BITS
_LAST_RANK = np.uint32(2**32 - 1)


class Sampler(NamedTuple):
    """Each request's settings. They are arrays, so new values compile nothing."""

    temperature: Float32[Array, "*B"]  # 0 is greedy
    top_k: Int32[Array, "*B"]  # 0 is off
    top_p: Float32[Array, "*B"] | None  # None leaves the thresholds of top-p and top-k out
    min_p: Float32[Array, "*B"]
    seed: UInt32[Array, "*B 2"]


class Choice(NamedTuple):
    tokens: Int32[Array, "B Q"]
    valid: Bool[Array, "B Q"]  # the logits have no NaN and a finite maximum
    logprobs: Float32[Array, "B Q"] | None  # before edits, temperature and truncation
    top_logprobs: Float32[Array, "B Q K"] | None = None
    top_ids: Int32[Array, "B Q K"] | None = None


@partial(jax.jit, static_argnames="runtime")
def sample_tokens(
    logits: Float32[Array, "B Q vocab_shard"],
    positions: Int32[Array, "B Q"],
    sampler: Sampler,
    runtime: Runtime,
    unedited: Float32[Array, "B Q vocab_shard"] | None = None,
) -> Choice:
    """Applies temperature, top-k, top-p and min-p, in that order, and draws for `positions`.

    Tokens that tie with the last one kept are kept too, except that `top_k` 1 and `top_p` 0 are
    greedy. If a mask or a penalty has changed `logits`, log-probabilities come from `unedited`.
    """
    unedited = logits if unedited is None else unedited
    temperature, top_k, top_p, min_p = jax.tree.map(lambda each: each[:, None, None], sampler[:4])
    greedy = _is_greedy(sampler)[:, None, None]
    temperature = jnp.where(greedy, 1, temperature)
    top, tempered_total, log_total = _totals(logits, temperature, unedited, runtime)
    gaps = (logits - top) / temperature
    odds = jnp.exp(gaps)
    kept = odds >= min_p
    if top_p is not None:
        top_k = jnp.where(greedy, 0, top_k)
        top_p = jnp.where(greedy, 1, top_p)
        kept &= _within_thresholds(_ranks(logits), odds, tempered_total, top_k, top_p, runtime)

    first_id = runtime.shard_index() * logits.shape[-1]
    token_ids = first_id + jnp.arange(logits.shape[-1], dtype=jnp.int32)
    noisy = jnp.where(kept, gaps + gumbel_noise(sampler.seed, positions, token_ids), -jnp.inf)
    tokens, chosen_logits = _best(jnp.where(greedy, logits, noisy), unedited, first_id, runtime)
    return Choice(tokens, jnp.isfinite(top[..., 0]), chosen_logits - log_total[..., 0])


def logit_noise(
    sampler: Sampler, positions: Int32[Array, "B Q"], token_ids: Int32[Array, "V"]
) -> Float32[Array, "B Q V"]:
    """What the draws at `positions` add to the logits, in effect. It is 0 in a greedy row."""
    scale = jnp.where(_is_greedy(sampler), 0, sampler.temperature)
    return scale[:, None, None] * gumbel_noise(sampler.seed, positions, token_ids)


def _is_greedy(sampler: Sampler) -> Bool[Array, "B"]:
    greedy = (sampler.temperature < np.finfo(np.float32).tiny) | (sampler.top_k == 1)
    return greedy if sampler.top_p is None else greedy | (sampler.top_p == 0)


def gumbel_noise(
    seed: UInt32[Array, "B 2"], positions: Int32[Array, "B Q"], token_ids: Int32[Array, "V"]
) -> Float32[Array, "B Q V"]:
    low = seed[:, :1]
    high = seed[:, 1:]
    place = positions.astype(jnp.uint32)
    first = _mix(low ^ _mix(place + np.uint32(0x9E3779B9)))
    second = _mix(_mix(high ^ _mix(low + np.uint32(0x7F4A7C15))) + place)
    bits = _mix(_mix(token_ids.astype(jnp.uint32) + first[..., None]) ^ second[..., None])
    # Unlikely tokens win on large noise, so that tail comes from near 0, where floats are dense.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A bijection in which every input bit flips every output bit about half the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's constants
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def _totals(
    logits: Float32[Array, "B Q vocab_shard"],
    temperature: Float32[Array, "B 1 1"],
    unedited: Float32[Array, "B Q vocab_shard"],
    runtime: Runtime,
) -> tuple[Float32[Array, "B Q 1"], Float32[Array, "B Q 1"], Float32[Array, "B Q 1"]]:
    """The top logit, the sum of the tempered odds against it, and the logsumexp of `unedited`.

    All three take one collective.
    """
    top = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(-1, keepdims=True)
    gaps = logits - jnp.maximum(top, np.finfo(np.float32).min)  # a shard may be all -inf
    odds = jnp.exp(gaps / temperature).sum(-1, keepdims=True)
    ours = jnp.stack([top, odds, jax.nn.logsumexp(unedited, -1, keepdims=True)])
    tops, odds, log_totals = runtime.all_gather(ours).swapaxes(0, 1)
    top = tops.max(0)
    odds *= jnp.exp((tops - top) / temperature)
    return top, odds.sum(0), jax.nn.logsumexp(log_totals, 0)


def _within_thresholds(
    ranks: UInt32[Array, "B Q vocab_shard"],
    odds: Float32[Array, "B Q vocab_shard"],
    total_odds: Float32[Array, "B Q 1"],
    top_k: Int32[Array, "B 1 1"],
    top_p: Float32[Array, "B 1 1"],
    runtime: Runtime,
) -> Bool[Array, "B Q vocab_shard"]:
    has_k = (top_k > 0) & (top_k < ranks.shape[-1] * runtime.shards)
    last, count = _last_kept(ranks, has_k.astype(jnp.int32), lambda _: top_k, runtime)
    kept = ranks <= jnp.where(has_k, last, _LAST_RANK)

    has_p = top_p < 1
    most = jnp.where(has_k, jnp.minimum(total_odds, count.astype(jnp.float32)), total_odds)
    masses = jnp.where(has_p & kept, _fixed_point(odds, most), 0)
    last, _ = _last_kept(ranks, masses, partial(_share, top_p), runtime)
    return kept & (ranks <= jnp.where(has_p, last, _LAST_RANK))


def _ranks(logits: Float32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Integers that rise as the logits fall."""
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    magnitude = bits & np.uint32(2**31 - 1)
    return jnp.where(logits < 0, bits, np.uint32(2**31 - 1) - magnitude)


def _fixed_point(
    odds: Float32[Array, "B Q V"], most: Float32[Array, "B Q 1"]
) -> Int32[Array, "B Q V"]:
    """Integer sums do not depend on their order. `most` bounds the sum of the odds in use."""
    # Only the bound's exponent is used, since its last bits do depend on the order.
    exponent = lax.bitcast_convert_type(most * 1.1, jnp.int32) >> 23
    scale = lax.bitcast_convert_type((2 * 127 + 30 - exponent) << 23, jnp.float32)
    return jnp.round(odds * scale).astype(jnp.int32)


def _share(top_p: Float32[Array, "B 1 1"], total: Int32[Array, "B Q 1"]) -> Int32[Array, "B Q 1"]:
    return jnp.ceil(top_p * total.astype(jnp.float32)).astype(jnp.int32).clip(1, total)


def _last_kept(
    ranks: UInt32[Array, "B Q vocab_shard"],
    weights: Int32[Array, "#B #Q #vocab_shard"],
    goal: Callable[[Int32[Array, "B Q 1"]], Int32[Array, "B #Q 1"]],
    runtime: Runtime,
) -> tuple[UInt32[Array, "B Q 1"], Int32[Array, "B Q 1"]]:
    """The rank at which the weights, summed from the top, reach `goal` of their total, and that
    sum, which takes in all the tokens of that rank.

    It is found a digit at a time, from a histogram of the tokens that match the digits so far.
    """
    weights = jnp.broadcast_to(weights, ranks.shape)
    found, above = (jnp.zeros((*ranks.shape[:2], 1), dtype) for dtype in (jnp.uint32, jnp.int32))
    wanted = None
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        # A rank outside the range wraps or overshoots. It is dropped, as is one with no weight.
        digits = jnp.where(weights > 0, jnp.minimum((ranks - found) >> shift, _BINS), _BINS)
        histogram = runtime.all_reduce(_histogram(digits.astype(jnp.int32), weights))
        sums = above + jnp.cumsum(histogram, -1, jnp.int32)
        wanted = goal(sums[..., -1:]) if wanted is None else wanted
        short = sums < wanted
        found += short.sum(-1, jnp.uint32, keepdims=True) << shift
        above += jnp.where(short, histogram, 0).sum(-1, jnp.int32, keepdims=True)
    return found, jnp.where(short, sums[..., -1:], sums).min(-1, keepdims=True)


@partial(jnp.vectorize, signature="(v),(v)->(bins)")
def _histogram(digits: Int32[Array, "V"], weights: Int32[Array, "V"]) -> Int32[Array, "bins"]:
    return jnp.zeros(_BINS, jnp.int32).at[digits].add(weights, mode="drop")


def _best(
    scores: Float32[Array, "B Q vocab_shard"],
    logits: Float32[Array, "B Q vocab_shard"],
    first_id: Int32[Array, ""],
    runtime: Runtime,
) -> tuple[Int32[Array, "B Q"], Float32[Array, "B Q"]]:
    """The id with the top score, the lowest on a tie, and its logit."""
    index = lax.argmax(scores, 2, jnp.int32)[..., None]
    floats = jnp.stack([jnp.take_along_axis(each, index, 2) for each in (scores, logits)])
    ours = jnp.concatenate([lax.bitcast_convert_type(floats, jnp.int32), (first_id + index)[None]])
    shards = runtime.all_gather(ours[..., 0])
    winner = lax.argmax(lax.bitcast_convert_type(shards[:, 0], jnp.float32), 0, jnp.int32)
    _, logit, token = jnp.take_along_axis(shards, winner[None, None], 0)[0]
    return token, lax.bitcast_convert_type(logit, jnp.float32)

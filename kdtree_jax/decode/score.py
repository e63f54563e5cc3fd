"""The log-probabilities of a prompt's own tokens."""

import math

import jax
from jax import lax
from jaxtyping import Array, Float, Int32

from kdtree_jax.decode.setting_checks import MAX_TOP_LOGPROBS
from kdtree_jax.layers.embed_head import Scores, score_tokens
from kdtree_jax.targets.protocol import Target

_TILES_AT_ONCE = 4  # bounds the logits that are alive


def score_tiles(
    target: Target, hidden: Float[Array, "tiles 64 hidden"], next_ids: Int32[Array, "tiles 64"]
) -> Scores:
    """Of the token after each state. It runs on every shard."""

    def score(block: tuple[Array, Array]) -> Scores:
        states, token_ids = block
        return score_tokens(target.logits(states), token_ids, MAX_TOP_LOGPROBS, target.runtime)

    def in_blocks(array: Array) -> Array:
        return array.reshape(-1, math.gcd(len(array), _TILES_AT_ONCE), *array.shape[1:])

    with jax.named_scope("score"):
        scores = lax.map(score, (in_blocks(hidden), in_blocks(next_ids)))
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), scores)

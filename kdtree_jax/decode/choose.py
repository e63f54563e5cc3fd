"""The target's own token after each hidden state."""

from jaxtyping import Array, Float, Int32

from kdtree_jax.layers.embed_head import greedy_tokens
from kdtree_jax.layers.sampler import Choice, Sampler, sample_tokens
from kdtree_jax.targets.protocol import Target


def choose_tokens(
    target: Target,
    hidden: Float[Array, "B Q hidden"],
    positions: Int32[Array, "B Q"],
    sampler: Sampler | None,
) -> Choice:
    """`positions` are the chosen tokens' own. With no sampler, no sampling code is compiled."""
    logits = target.logits(hidden)
    if sampler is None:
        return Choice(*greedy_tokens(logits, target.runtime), logprobs=None)
    return sample_tokens(logits, positions, sampler, target.runtime)

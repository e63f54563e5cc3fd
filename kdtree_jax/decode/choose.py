"""The target's own token after each hidden state."""

from jaxtyping import Array, Float, Int32

from kdtree_jax.decode.logit_edits import edit_logits
from kdtree_jax.decode.setting_checks import MAX_TOP_LOGPROBS
from kdtree_jax.decode.state import Rows
from kdtree_jax.layers.embed_head import greedy_tokens, score_tokens
from kdtree_jax.layers.sampler import Choice, sample_tokens
from kdtree_jax.targets.protocol import Target
from pallas_kernels import Tree


def choose_tokens(
    target: Target,
    hidden: Float[Array, "B Q hidden"],
    positions: Int32[Array, "B Q"],
    rows: Rows,
    tree: Tree | None = None,
    barred: Int32[Array, "B Q words"] | None = None,
) -> Choice:
    """`positions` are the chosen tokens' own. Code for settings that `rows` lacks is left out."""
    runtime = target.runtime
    logits = target.logits(hidden)
    edited = edit_logits(logits, rows, tree, runtime, barred)
    if rows.sampler is None:
        return Choice(*greedy_tokens(edited, runtime), logprobs=None)
    # Reported log-probabilities are the target's own, from before any edit.
    choice = sample_tokens(edited, positions, rows.sampler, runtime, unedited=logits)
    if rows.edits is None:
        return choice
    scores = score_tokens(logits, choice.tokens, MAX_TOP_LOGPROBS, runtime)
    return Choice(choice.tokens, choice.valid, *scores)

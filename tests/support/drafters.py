"""Drafters whose proposals a test dictates. They keep the real drafter's context cache."""

import jax.numpy as jnp
import numpy as np

from kdtree_jax.benchmarks.common.stand_ins import with_stand_ins
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.protocol import Proposal
from kdtree_jax.layers.embed_head import top_log_probs
from kdtree_jax.layers.parameter import Parameter
from tests.support import toy

DEPTH = toy.DRAFTER["block_size"] - 1
# Rank 0 is so much likelier than the others that the chain of rank 0 fills the tree first.
CONFIDENT = np.broadcast_to(-0.01 - 3.0 * np.arange(64), (DEPTH, 64))


class Scripted(DFlash):
    """Offers the script's token at `ranks[d]`, and the ids around it at the other ranks."""

    def propose(self, target, cache, page_table, tokens, lengths, topk, sampler):
        scripts = self.scripts[...]
        ours = scripts[(scripts[:, 0] == tokens[:, :1]).argmax(1)]
        right = jnp.take_along_axis(ours, lengths[:, None] + 1 + jnp.arange(DEPTH), 1, mode="clip")
        ids = (right[..., None] + jnp.arange(topk) - self.ranks[...][:, None]) % toy.VOCAB
        return Proposal(jnp.broadcast_to(self.log_probs[...][:, :topk], ids.shape), ids)


class FixedLogits(DFlash):
    def propose(self, target, cache, page_table, tokens, lengths, topk, sampler):
        logits = jnp.broadcast_to(self.logits[...], (len(tokens), DEPTH, toy.VOCAB))
        return Proposal(*top_log_probs(logits, topk, self.runtime))


def _swap(weights, kind, **arrays):
    swapped = with_stand_ins(weights, {DFlash: kind})
    for name, array in arrays.items():
        weight = Parameter(jnp.asarray(array), axes=(None,) * array.ndim, role="bias")
        setattr(swapped.drafter, name, weight)
    return swapped


def scripted(weights, scripts, ranks=(0,) * DEPTH, log_probs=CONFIDENT):
    """`scripts` are whole sequences, prompt included, told apart by their first token."""
    assert len({script[0] for script in scripts}) == len(scripts)
    scripts = [*scripts, *scripts[:1] * (3 - len(scripts))]  # equal shapes share programs
    scripts = toy.padded(scripts, max(toy.CONTEXT, *map(len, scripts)), fill=0)[0]
    return _swap(
        weights, Scripted, scripts=scripts, ranks=np.int32(ranks), log_probs=np.float32(log_probs)
    )


def fixed_logits(weights, logits):
    return _swap(weights, FixedLogits, logits=np.float32(logits))

"""Teacher-forced logits in which a router's near-tie can go the other way."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from kdtree_jax.benchmarks.common.stand_ins import moe_blocks, with_stand_ins
from kdtree_jax.layers.moe import Router
from kdtree_jax.layers.parameter import declare
from tests.support import probes

BF16_MARGIN = 0.5
ROUTER_TIE = 2**-8  # bfloat16's rounding of a score of 1


class _TippedRouter(Router):
    """Where `tipped`, the last chosen expert gives way to one within ROUTER_TIE of it."""

    def choose(self, logits, live):
        usual, other, tipped = super().choose(logits, live), nnx.clone(self), self.tipped[...]
        bias = self.e_score_correction_bias
        other.e_score_correction_bias = bias.replace(
            bias[...].at[usual[0][tipped.argmax(), -1]].subtract(ROUTER_TIE)
        )
        pairs = zip(Router.choose(other, logits, live), usual, strict=True)
        return tuple(jnp.where(tipped[:, None], *pair) for pair in pairs)


def shortfalls(weights, token_ids, layer=None, position=None):
    """[N - 1]: how far each later token is below the top logit, with one router tipped or none."""
    weights = with_stand_ins(weights, {Router: _TippedRouter})
    for index, block in enumerate(moe_blocks(weights.target)):
        tipped = (np.arange(len(token_ids)) == position) & (index == layer)
        block.gate.tipped = declare(tipped.shape, bool, (None,)).replace(tipped)
    logits = probes.target_logits(weights, token_ids)[:-1]
    return logits.max(1) - logits[np.arange(len(logits)), token_ids[1:]]


def least_shortfall(weights, token_ids, position):
    """At one position, over each layer's being tipped there."""
    layers = range(len(moe_blocks(weights.target)))
    return min(shortfalls(weights, token_ids, layer, position)[position] for layer in layers)


def assert_within_rounding(exact, prompts, outputs):
    """Of bfloat16 outputs, against the float32 weights `exact`. A text has up to 256 tokens."""
    found, tipped = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = prompt + output
        padded = ids + [0] * (256 - len(ids))
        each = shortfalls(exact, padded)
        for position in range(len(prompt) - 1, len(ids) - 1):
            if each[position] > BF16_MARGIN:
                tipped.append(float(each[position]))
                each[position] = least_shortfall(exact, padded, position)
            found.append(each[position])
    print(f"\nlargest of {len(found)} shortfalls {max(found):.3f}; before tipping {tipped}")
    assert max(found) <= BF16_MARGIN
    assert len(tipped) <= len(found) / 200

"""Sampling by the book: float64, a sort, and the whole vocabulary. Only the noise is shared."""

import jax
import numpy as np

from kdtree_jax.decode.sampling_params import seed_words
from kdtree_jax.layers.sampler import gumbel_noise
from tests.support import toy

_noise = jax.jit(gumbel_noise)


def log_softmax(logits):
    gaps = np.float64(logits) - logits.max(-1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(-1, keepdims=True))


def distribution(logits, params):
    """[vocabulary] -> [vocabulary]"""
    if params.temperature == 0 or params.top_k == 1:
        return np.float64(np.arange(len(logits)) == logits.argmax())
    odds = np.exp((np.float64(logits) - logits.max()) / params.temperature)
    order = np.argsort(-logits)
    if 0 < params.top_k < len(logits):
        odds[logits < logits[order[params.top_k - 1]]] = 0
    if params.top_p < 1:
        last = np.searchsorted(odds[order].cumsum(), params.top_p * odds.sum())
        odds[logits < logits[order[last]]] = 0
    odds[odds < params.min_p] = 0
    return odds / odds.sum()


def draw(logits, positions, params):
    """A token for each position, all from the same logits."""
    ids = np.arange(len(logits), dtype=np.int32)
    noise = np.asarray(_noise(seed_words(params.seed or 0)[None], np.int32([positions]), ids))[0]
    with np.errstate(divide="ignore"):
        return (np.log(distribution(logits, params)) + noise).argmax(-1).tolist()


def assert_sampled(prompt, output, params, logprobs=None):
    """Every output token is the float64 reference's draw after the tokens before it."""
    logits = toy.reference_logits([*prompt, *output])[len(prompt) - 1 : -1]
    assert output == [draw(row, [at], params)[0] for at, row in enumerate(logits, len(prompt))]
    if logprobs is not None:
        expected = log_softmax(logits)[np.arange(len(output)), output]
        np.testing.assert_allclose(logprobs, expected, atol=1e-4, rtol=0)

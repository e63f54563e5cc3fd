"""Sampling by the book: float64, a sort, and the whole vocabulary. Only the noise is shared."""

import jax
import numpy as np

from kdtree_jax.decode.seeds import seed_words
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


def edited(logits, prompt, output, params, stops=()):
    """One position's logits under the bias, `min_tokens` and the penalties, a token at a time."""
    logits = np.array(logits, np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        logits[[*stops, *params.stop_token_ids]] = -np.inf
    for token in {*prompt, *output}:
        penalty = params.repetition_penalty
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    return logits


def assert_edited(prompt, output, params):
    """As `assert_sampled`, from edited logits."""
    rows = toy.reference_logits([*prompt, *output])[len(prompt) - 1 : -1]
    assert output == [
        draw(edited(row, prompt, output[:at], params, [toy.EOS]), [len(prompt) + at], params)[0]
        for at, row in enumerate(rows)
    ]


def assert_scores(logits, token_ids, logprobs, top_logprobs, count, tolerance=1e-4):
    """Row i of `logits` predicts `token_ids[i]`."""
    expected = log_softmax(logits)
    own = expected[np.arange(len(token_ids)), token_ids]
    np.testing.assert_allclose(logprobs, own, atol=tolerance, rtol=0)
    for row, token, logprob, top in zip(expected, token_ids, logprobs, top_logprobs, strict=True):
        values = list(top.values())
        np.testing.assert_allclose(values, row[list(top)], atol=tolerance, rtol=0)
        np.testing.assert_allclose(values, np.sort(row)[::-1][:count], atol=tolerance, rtol=0)
        assert top.get(token, logprob) == logprob

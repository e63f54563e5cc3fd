"""Reads what the models compute, through the same paths as decoding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from kdtree_jax import SamplingParams, Status, prefill
from kdtree_jax.decode.round import run_round
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.layers.cache import AttentionMetadata
from kdtree_jax.layers.parameter import named_parameters, with_values
from kdtree_jax.layers.prepare import prepare_weights
from tests.support import toy

UNSTOPPED = SamplingParams(max_tokens=10**6, ignore_eos=True)
THIRTY = SamplingParams(max_tokens=30, ignore_eos=True)


@jax.jit
def _logits(weights, token_ids):
    def run(weights, caches, token_ids):
        nothing = jnp.zeros(1, jnp.int32)
        metadata = AttentionMetadata.of_sequence(nothing[:, None], nothing, token_ids.shape[1])
        target = weights.target
        shards = target.runtime.all_gather(
            target.logits(target(token_ids, caches.target, metadata).hidden)
        )
        return caches, jnp.concatenate(list(shards), -1)

    return weights.run_sharded(run, weights.allocate_caches(1), token_ids)[1]


def as_on_a_gpu(weights):
    """With the layout that loading gives there."""
    if weights.on_gpu:
        return weights
    prepared = prepare_weights(weights, weights.mesh)
    assert named_parameters(prepared.target).keys() != named_parameters(weights.target).keys()
    return prepared


def target_logits(weights, token_ids):
    """[N, vocabulary], teacher-forced."""
    return np.asarray(_logits(weights.without_drafter(), np.int32([token_ids])))[0]


@partial(jax.jit, static_argnums=2)
def _proposal(weights, state, topk):
    def run(weights, caches, rows):
        history = rows.page_table, rows.tokens, rows.lengths
        return caches, weights.drafter.propose(weights.target, caches.drafter, *history, topk)

    return weights.run_sharded(run, *state)[1]


def proposals(weights, prompt_ids, *topks):
    """The token that prefill chose, and then the drafter's proposal at each of `topks`."""
    state = prefill(weights, *toy.padded([prompt_ids]), UNSTOPPED, max_model_len=toy.CONTEXT)
    batches = jax.device_get([_proposal(weights, state, topk) for topk in topks])
    return int(state.output_ids(1)[0, 0]), *jax.tree.map(lambda array: array[0], batches)


def draft_log_probs(weights, prompt_ids):
    """The token that prefill chose, and the drafter's [D, vocabulary] for the ones after it."""
    anchor, (log_probs, ids, _) = proposals(weights, prompt_ids, toy.VOCAB)
    return anchor, np.take_along_axis(log_probs, ids.argsort(), -1)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def start(weights, prompts, sampling=THIRTY):
    """Always the same shapes, so that tests share what is compiled."""
    return prefill(weights, *toy.padded(prompts, 140), sampling, max_model_len=192)


one_round = jax.jit(run_round, static_argnums=2)


def generate(weights, prompts, sampling=THIRTY, *, budget, topk=None):
    return finish(weights, start(weights, prompts, sampling), budget=budget, topk=topk)


def finish(weights, state, *, budget, topk=None):
    """Each row's tokens as a list, and the statuses."""
    shape = TreeShape.fit(budget, topk, weights.drafter, weights.target.config.vocab_size)
    while Status.RUNNING in state.status.tolist():
        state, _ = one_round(weights, state, shape)
    rows = zip(state.output_ids(30).tolist(), state.output_lengths.tolist(), strict=True)
    return [ids[:length] for ids, length in rows], state.status.tolist()


def missing_kernels(lowered_text, *names):
    """Those of `names` that no Mosaic call in the program holds."""
    calls = [line for line in lowered_text.splitlines() if "custom_call @mosaic_gpu" in line]
    return [name for name in names if not any(name in call for call in calls)]


def edited(weights, name, change):
    """`weights` with one array passed through `change`, as numpy."""
    values = {key: weight[...] for key, weight in named_parameters(weights).items()}
    array = np.array(values[name])
    change(array)
    return with_values(weights, values | {name: jax.device_put(array, values[name].sharding)})

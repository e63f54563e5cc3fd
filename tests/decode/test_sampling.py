"""The sampler against a sort, and the rounds against the target's own distribution."""

import re
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy import stats

from kdtree_jax import SamplingParams, decode_round, generate_tokens
from kdtree_jax.decode.state import sampler_of
from kdtree_jax.errors import UserError
from kdtree_jax.layers.runtime import Runtime, per_shard
from kdtree_jax.layers.sampler import gumbel_noise, sample_tokens
from kdtree_jax.sharding import MESH_AXIS, make_mesh
from tests.support import drafters, draws, probes, toy

SETTINGS = [
    {"temperature": 0, "top_p": 0.5},
    {"temperature": 1},
    {"temperature": 1, "top_p": 0.95},
    {"temperature": 0.6, "top_p": 0.3},
    {"temperature": 1, "top_p": 1e-9},
    {"temperature": 5, "top_k": 1},
    {"temperature": 1e6, "top_k": 7},
    {"temperature": 2, "top_k": 10**6},
    {"temperature": 3, "top_k": 20, "top_p": 0.62},
    {"temperature": 2, "min_p": 0.3},
    {"temperature": 4, "top_k": 300, "top_p": 0.9, "min_p": 0.1},
    {"temperature": 1e-30},
]
EACH = [SamplingParams(**each, seed=2**63 + 5**index) for index, each in enumerate(SETTINGS)]


def sharded_sampler(shards):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    specs = PartitionSpec(None, None, MESH_AXIS), PartitionSpec(), PartitionSpec()
    step = partial(sample_tokens, runtime=Runtime(shards=shards))
    return jax.jit(per_shard(step, make_mesh(shards), specs, PartitionSpec()))


def sample(logits, positions, each, shards):
    """Each of the settings, at each of the positions, on the same logits."""
    program = sharded_sampler(shards)
    sampler = jax.tree.map(lambda *rows: np.stack(rows), *map(sampler_of, each))
    positions = np.broadcast_to(np.int32(positions), (len(each), len(positions)))
    for row in np.float32(logits):
        full = np.broadcast_to(row, (*positions.shape, len(row)))
        yield row, jax.device_get(program(full, positions, sampler))


@pytest.mark.parametrize(("shards", "vocabulary", "count"), [(8, 320, 200), (1, 163_840, 2)])
def test_draws_equal_those_of_a_sort(shards, vocabulary, count):
    spread = np.random.RandomState(0).randn(vocabulary)
    tied = np.round(spread * 2) * np.where(np.arange(vocabulary) % 2, 0.5, -0.5)  # and -0.0
    mostly_banned = np.where(np.arange(vocabulary) < 100, spread, -np.inf)
    logits = [3 * spread, 0.01 * spread - 50, tied, mostly_banned, 0 * spread]
    broken = [np.where(np.arange(vocabulary) == 77, bad, spread) for bad in (np.nan, np.inf)]
    positions = range(count)
    results = list(sample([*logits, *broken, spread - np.inf], positions, EACH, shards))
    for row, choice in results[: len(logits)]:
        assert choice.tokens.tolist() == [draws.draw(row, positions, each) for each in EACH]
        expected = draws.log_softmax(row)[choice.tokens]
        np.testing.assert_allclose(choice.logprobs, expected, atol=1e-4, rtol=0)
        assert choice.valid.all()
    assert not any(choice.valid.any() for _, choice in results[len(logits) :])


def test_the_vocabulary_is_neither_sorted_nor_gathered():
    sampler = jax.tree.map(lambda value: value[None], sampler_of(EACH[0]))
    inputs = np.zeros((1, 2, 163_840), np.float32), np.zeros((1, 2), np.int32), sampler
    text = sharded_sampler(8).lower(*inputs).as_text()
    assert not re.search(r"stablehlo\.sort|top_k", text)
    moved = re.findall(r'stablehlo\.(all_\w+)".*?-> tensor<(\w+)x\w+>', text, re.DOTALL)
    assert moved == [
        ("all_gather", "8x3x1x2x1"),
        *[("all_reduce", "1x2x256")] * 8,
        ("all_gather", "8x3x1x2"),
    ]


def test_noise_is_gumbel_and_unrelated_between_neighbours():
    seeds = np.uint32([(low, high) for high in range(2) for low in range(32)])
    positions = np.broadcast_to(np.arange(64, dtype=np.int32), (64, 64))
    noise = np.asarray(jax.jit(gumbel_noise)(seeds, positions, positions[0]))
    assert stats.kstest(noise.ravel(), stats.gumbel_r.cdf).pvalue > 1e-3
    for shift in (1, 0, 0), (32, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (0, 1, -1):
        assert stats.pearsonr(noise.ravel(), np.roll(noise, shift, (0, 1, 2)).ravel())[1] > 1e-3


def test_rounds_fit_the_targets_joint_distribution(weights, prompts, plain):
    """Three tokens after a fixed one, with 512 seeds."""
    params, rows = SamplingParams(temperature=0.5, top_k=3), 512
    prefix = [*prompts[0], plain[0][0]]
    joint = {(): 1.0}
    for _ in range(3):
        nexts = {
            i: draws.distribution(toy.reference_logits([*prefix, *i])[-1], params) for i in joint
        }
        joint = {
            (*ids, token): joint[ids] * nexts[ids][token]
            for ids, token in product(joint, range(toy.VOCAB))
            if nexts[ids][token]
        }

    state = jax.device_get(probes.start(weights, prompts))
    copies = jax.tree.map(lambda array: np.repeat(array[:1], rows, 0), state)
    sampler = jax.tree.map(
        lambda value: np.stack([value] * rows), jax.device_get(sampler_of(params))
    )
    sampler.seed[:, 0] = np.arange(rows)

    def fit(ranks, temperature):
        scripted = drafters.scripted(weights, [[*prefix, *max(joint, key=joint.get)]], ranks)
        state = copies._replace(
            rows=copies.rows._replace(
                page_table=np.arange(rows, dtype=np.int32)[:, None],
                sampler=sampler._replace(temperature=np.full(rows, temperature, np.float32)),
            )
        )
        rounds = 0
        while (unfinished := np.asarray(state.output_lengths) < 4).any():
            state, rounds = decode_round(scripted, state, budget=2)[0], rounds + unfinished.mean()
        outputs = list(map(tuple, np.asarray(state.output_ids(4))[:, 1:].tolist()))
        assert set(outputs) <= set(joint)
        expected = rows * np.array(list(joint.values()))
        return stats.chisquare(list(map(outputs.count, joint)), expected).pvalue, rounds

    right, wrong = (0,) * drafters.DEPTH, (100,) * drafters.DEPTH
    good, bad, argmax = fit(right, 0.5), fit(wrong, 0.5), fit(right, 0)
    assert good[0] == bad[0] > 1e-3
    assert good[1] < 2.5 < bad[1]
    assert argmax[0] < 1e-9  # so the test can tell when verification does not sample


def test_a_seed_gives_the_reference_tokens_on_four_devices(
    load_on, toy_target, toy_drafter, prompts
):
    weights = load_on(4, toy_target, toy_drafter)
    each = [
        SamplingParams(max_tokens=12, temperature=1, top_p=0.9, seed=2**40, ignore_eos=True),
        SamplingParams(max_tokens=9, ignore_eos=True),
    ]
    ids, lengths, _, logprobs = generate_tokens(
        weights, *toy.padded(prompts[:2]), each, max_tokens=12, budget=7, return_logprobs=True
    )
    assert lengths.tolist() == [12, 9] and logprobs[1, 9:].tolist() == [0] * 3
    for row, count in enumerate(lengths.tolist()):
        output = ids[row, :count].tolist()
        draws.assert_sampled(prompts[row], output, each[row], logprobs[row, :count])


def test_new_settings_are_not_traced_again():
    traces = []
    step = jax.jit(lambda params: traces.append(None) or sampler_of(params))
    for params in EACH:
        assert step(params).seed.tolist() == [params.seed % 2**32, params.seed >> 32]
        assert jax.tree.map(lambda leaf: leaf, params) == params
    assert len(traces) == 1


def test_the_pure_functions_name_what_they_lack(weights, prompts):
    with pytest.raises(UserError, match="needs a seed"):
        probes.start(weights, prompts, SamplingParams(temperature=1))
    with pytest.raises(UserError, match="logprobs=True"):
        probes.start(weights, prompts).output_logprobs(1)

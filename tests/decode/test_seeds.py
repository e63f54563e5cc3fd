"""Inside a user's jit, a seed may be traced or a JAX key."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax import SamplingParams, generate_tokens
from kdtree_jax.decode.state import sampler_of
from kdtree_jax.errors import UserError
from tests.support import toy


@jax.jit
def words(seed):
    params = replace(SamplingParams(seed=seed), temperature=1)
    params.check_pure()
    return sampler_of(params).seed


def test_a_rollout_loop_in_one_program_gives_the_tokens_of_integer_seeds(weights):
    run = partial(generate_tokens, max_tokens=6, budget=0)
    prompt = toy.padded([toy.prompt(5)])

    @jax.jit
    def rollouts(weights, keys):
        return jax.lax.map(
            lambda key: run(weights, *prompt, SamplingParams(temperature=1, seed=key))[0], keys
        )

    keys = jax.random.split(jax.random.key(0), 2)
    seeds = [SamplingParams(seed=key).seed for key in keys]
    assert all(isinstance(seed, int) and seed >= 2**32 for seed in seeds)
    expected = [run(weights, *prompt, SamplingParams(temperature=1, seed=s))[0] for s in seeds]
    np.testing.assert_array_equal(rollouts(weights, keys), expected)
    assert not np.array_equal(*expected)


@pytest.mark.parametrize("make", [jnp.int32, jnp.uint32, jax.random.key, jax.random.PRNGKey])
def test_each_form_of_7_is_the_seed_7(make):
    assert SamplingParams(seed=make(7)).seed == 7
    assert words(make(7)).tolist() == [7, 0]


def test_a_wide_seed_keeps_both_words(set_x64):
    set_x64(True)
    assert words(jnp.uint64(5 << 32 | 7)).tolist() == [7, 5]


def test_another_generators_key_is_the_same_seed_traced_or_not():
    keys = [jax.random.key(each, impl="rbg") for each in (1, 2)]
    seeds = [SamplingParams(seed=key).seed for key in keys]
    assert [words(key).tolist() for key in keys] == [[s % 2**32, s >> 32] for s in seeds]
    assert seeds[0] != seeds[1]


@pytest.mark.parametrize(
    "make",
    [lambda: jnp.float32(1), lambda: jnp.arange(2), lambda: jax.random.split(jax.random.key(0))],
)
def test_anything_else_is_refused(make):
    with pytest.raises(UserError, match="seed must be an integer or one JAX key"):
        words(make())

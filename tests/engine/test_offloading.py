"""Pages that come back from host memory change nothing but the work that is done."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax import LLM
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.options import Options
from kdtree_jax.runner import pinned
from kdtree_jax.runner.block_steps import LoadStep, SaveStep
from tests.support import engines, toy
from tests.support.requests import PLAIN, TWENTY
from tests.support.servers import serving

OFFLOADING = {"max_cache_tokens": toy.CONTEXT, "kv_offloading_size": 0.25}
SCORED = replace(TWENTY, max_tokens=4, logprobs=True)
ONE = replace(TWENTY, max_tokens=1)
HISTORY = toy.prompt(330, seed=330)
CROWDING = toy.prompt(390, seed=390)  # it takes the whole pool
WAYS = {"one": (1, False), "eight": (8, False), "split": (8, True)}


def config_for(target, drafter, shards, split, **options):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    options |= {"tensor_parallel_size": shards, "context_parallel": split, "tree_budget": 7}
    options = {"dtype": "float32", "max_num_seqs": 1} | OFFLOADING | options
    return EngineConfig.make(Options(target, drafter, **options))


def loaded_tokens(llm):
    return engines.when_idle(llm, lambda loop: loop.offloader.loaded_tokens)


@pytest.fixture(scope="module")
def shared(toy_target):
    with LLM(toy_target, **PLAIN, **OFFLOADING) as llm:
        yield llm


@pytest.fixture
def offloading(shared):
    """With the history's pages in host memory, and none of them on the device."""
    shared.reset_prefix_cache()
    for prompt in HISTORY, CROWDING:
        shared.generate([prompt], ONE)
    return shared


@pytest.mark.parametrize(
    ("way", "kv_cache_dtype"), [("one", "auto"), ("eight", "fp8"), ("split", "auto")]
)
def test_a_return_gives_the_same_tokens_rounds_and_trees(
    way, kv_cache_dtype, toy_target, toy_drafter
):
    """The toy drafter is never right, so its trees are what would show a broken cache."""
    config = config_for(toy_target, toy_drafter, *WAYS[way], kv_cache_dtype=kv_cache_dtype)
    trees = []
    client = EngineClient(config, lambda _, result: trees.append(result.tree.logw))

    def run(prompt, params=SCORED):
        trees.clear()
        [completion] = client.complete([config.inputs.request(prompt, params)])
        return completion, np.array(trees)

    cold, cold_trees = run(HISTORY)
    compiled = client.compile_seconds
    run(CROWDING, replace(SCORED, max_tokens=1))
    back, back_trees = run(HISTORY)
    assert client.engine.loop.offloader.loaded_tokens == back.stats.cached_tokens == 320
    assert (back.token_ids, back.stats.rounds) == (cold.token_ids, cold.stats.rounds)
    np.testing.assert_allclose(back.logprobs, cold.logprobs, atol=1e-4, rtol=0)
    np.testing.assert_allclose(back_trees, cold_trees, atol=1e-4, rtol=0)
    assert client.compile_seconds == compiled
    client.close()


@pytest.mark.parametrize(("shards", "split"), WAYS.values(), ids=WAYS)
def test_a_block_holds_each_bit_once_and_returns_it_to_any_page(
    shards, split, toy_target, toy_drafter
):
    """The target's pages get another dtype than the drafter's, and a width that devices do not
    divide."""
    config = config_for(toy_target, toy_drafter, shards, split)
    plan = config.plan.offloading
    runner = config.make_runner(config.blueprint.load())
    cache_bytes = sum(leaf[0].nbytes for leaf in jax.tree.leaves(runner.state.caches))
    assert runner.state.block.nbytes == plan.block_pages * cache_bytes == shards * plan.block_bytes

    def noise(like, dtype, width):
        shape = *like.shape[:2], width
        bits = np.random.default_rng(width).bytes(np.prod(shape) * jnp.dtype(dtype).itemsize)
        return jax.device_put(np.frombuffer(bits, dtype).reshape(shape), like.sharding)

    target = tuple(noise(each, np.int8, 7) for each in runner.state.target_cache)
    drafter = tuple(noise(each, np.int32, each.shape[2]) for each in runner.state.drafter_cache)
    state = runner.state._replace(target_cache=target, drafter_cache=drafter)
    save, load = (jax.jit(step(3)) for step in (SaveStep, LoadStep))
    _, block = save(runner.weights, state, (np.int32([5, 0, 3]),))
    state = state._replace(block=pinned.to_devices(pinned.to_host(block), like=block))
    state, _ = load(runner.weights, state, (LoadStep(3).inputs({0: 1, 2: 6}),))
    _, moved = save(runner.weights, state, (np.int32([1, 0, 6]),))
    np.testing.assert_array_equal(moved, block)
    for before, after in zip(target + drafter, jax.tree.leaves(state.caches), strict=True):
        assert (np.asarray(before) != np.asarray(after)).any((1, 2)).sum() == 2


def test_another_salt_a_reset_and_new_weights_each_give_no_hit(offloading, toy_target):
    def hit(salt=None):
        [completion] = offloading.generate([HISTORY], replace(ONE, cache_salt=salt))
        offloading.generate([CROWDING], ONE)
        return completion.stats.cached_tokens

    assert [hit(salt) for salt in ("a", None, "a")] == [0, 320, 320]
    offloading.reset_prefix_cache()
    assert [hit(), hit()] == [0, 320]
    offloading.update_weights(toy_target)
    assert [hit(), hit()] == [0, 320]


def test_a_prompt_that_is_scored_is_computed(offloading):
    [completion] = offloading.generate([HISTORY], replace(ONE, prompt_logprobs=0))
    assert (completion.stats.cached_tokens, len(completion.prompt_logprobs)) == (0, 330)


def test_a_preempted_request_gets_its_pages_back(offloading, llm):
    prompts = [toy.prompt(length, seed=length) for length in (180, 200)]
    each = [replace(SCORED, max_tokens=n, temperature=1, seed=n) for n in (85, 30)]
    computed, loaded = engines.prefill_tokens(offloading), loaded_tokens(offloading)
    completions = offloading.generate(prompts, each)
    assert completions[1].stats.preemptions == 1
    assert loaded_tokens(offloading) - loaded == 64
    assert engines.prefill_tokens(offloading) - computed <= 180 + 200 + 64
    engines.assert_nothing_is_left(offloading)
    for completion, alone in zip(completions, llm.generate(prompts, each), strict=True):
        assert completion.token_ids == alone.token_ids
        np.testing.assert_allclose(completion.logprobs, alone.logprobs, atol=1e-4, rtol=0)


def test_a_stream_goes_on_while_a_copy_has_not_arrived(offloading, monkeypatch):
    """Here no copy seems to arrive until the stream has ended."""
    loop = engines.when_idle(offloading, lambda loop: loop)
    offloader = loop.offloader
    note_arrivals, waits = offloader.note_arrivals, []

    def late(*, wait):
        if not any(each.decoding for each in loop.scheduler.running):
            note_arrivals(wait=wait)
        elif offloader.pages.on_their_way:
            waits.append(wait)

    monkeypatch.setattr(offloader, "note_arrivals", late)
    stream, back = offloading.generate([[1, 2, 3], HISTORY], [TWENTY, ONE])
    assert len(waits) >= 19 and not any(waits)
    assert back.stats.cached_tokens == 320
    toy.assert_greedy([1, 2, 3], stream.token_ids)
    toy.assert_greedy(HISTORY, back.token_ids)


def test_a_failed_copy_costs_its_request_and_the_hosts_pages(offloading, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no memory")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="no memory"):
        patch.setattr(pinned, "to_devices", fail)
        offloading.generate([HISTORY], ONE)
    [completion] = offloading.generate([HISTORY], ONE)
    assert completion.stats.cached_tokens == 0
    toy.assert_greedy(HISTORY, completion.token_ids)


def test_the_metrics_count_the_copies(offloading):
    plan = offloading._config.plan.offloading
    with serving(offloading._client) as remote:

        def counts():
            copied = [
                remote.metric("kv_offload_total_bytes_total", transfer_type=way) / plan.block_bytes
                for way in ("GPU_to_CPU", "CPU_to_GPU")
            ]
            return np.array([*copied, remote.metric("external_prefix_cache_hits_total")])

        before = counts()
        offloading.generate([HISTORY], ONE)
        assert list(counts() - before) == [-(-5 // plan.block_pages)] * 2 + [320]
        assert 0 < remote.metric("cpu_cache_usage_perc") < 1
        assert remote.metric("cache_config_info", num_cpu_blocks=str(plan.tokens // 64)) == 1

"""A pause holds, finishes or ends the running requests, and the weights may change meanwhile."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.client.completion import WeightSpan
from kdtree_jax.errors import UserError
from tests.support import engines, toy
from tests.support.new_weights import NEW, NORM, OLD, FailingMidway
from tests.support.requests import PLAIN, PROMPTS
from tests.support.servers import wait_until

ROLLOUT = SamplingParams(max_tokens=40, temperature=1, seed=5, logprobs=True, ignore_eos=True)
THREE = [PROMPTS[2], PROMPTS[1], PROMPTS[0]]  # the last waits for a slot


@pytest.fixture(scope="module")
def trained(toy_target):
    with LLM(toy_target, **PLAIN) as llm:
        yield llm


@pytest.fixture
def pool(trained):
    with ThreadPoolExecutor(3) as pool:
        yield pool
        trained.pause("abort")
        trained.update_weights(OLD, version="old")
        trained.resume()
    engines.assert_nothing_is_left(trained)


@pytest.fixture(scope="module")
def unpaused(llm):
    return [each.token_ids for each in llm.generate(THREE, ROLLOUT)]


@contextmanager
def in_mid_rollout(llm, pool):
    """Yields a function that makes a call, which the engine gets after its tenth step."""

    def call(function, *arguments):
        with engines.arrival(llm._client.engine.inbox):
            return pool.submit(function, *arguments)

    with engines.held_after(10) as held:
        call.rollouts = pool.submit(llm.generate, THREE, ROLLOUT)
        assert held.wait(60)
        yield call


def paused(llm, pool, mode):
    with in_mid_rollout(llm, pool) as call:
        pause = call(llm.pause, mode)
    pause.result()
    return call.rollouts


def test_kept_rollouts_go_on_as_a_new_engine_would_continue_them(trained, pool, unpaused, tmp_path):
    trained.update_weights(OLD, version="before")
    rollouts = paused(trained, pool, "keep")
    assert trained._client.status()[:3] == (0, 3, 0)  # running, waiting and pages
    trained.update_weights(NEW, version="after")
    assert not rollouts.done()
    trained.resume()

    cuts = []
    with LLM(toy.write_like_kimi(tmp_path, toy.TARGET, NEW), **PLAIN) as new:
        for prompt, ours, old in zip(THREE, rollouts.result(), unpaused, strict=True):
            cuts.append(cut := ours.weight_versions[-1].start)
            spans = [WeightSpan("before", 0, cut), WeightSpan("after", cut, 40)]
            assert ours.weight_versions == spans[not cut :]
            # Any page from the old weights would change these scores.
            [rest] = new.generate([prompt + old[:cut]], replace(ROLLOUT, max_tokens=40 - cut))
            assert ours.token_ids == old[:cut] + rest.token_ids != old
            assert ours.logprobs[cut:] == pytest.approx(rest.logprobs, abs=1e-4)
    assert min(cuts[:2]) > 0 and cuts[2] == 0


def test_a_pause_alone_changes_no_token_and_holds_new_requests(trained, pool, unpaused):
    rollouts = paused(trained, pool, "keep")
    with engines.recorded_steps(trained) as steps:
        later = pool.submit(trained.generate, THREE[:1], ROLLOUT)
        wait_until(lambda: trained._client.status().waiting == 4)
        trained.pause("wait")  # a second one has nothing to wait for
        assert not steps and not trained._client.status().is_stepping
    trained.resume()
    assert [each.token_ids for each in rollouts.result() + later.result()] == [
        *unpaused,
        unpaused[0],
    ]


def test_wait_lets_them_finish(trained, pool, unpaused):
    rollouts = paused(trained, pool, "wait")
    assert [each.token_ids for each in rollouts.result(60)] == unpaused
    assert trained._client.status().is_paused


def test_abort_ends_them_with_what_they_have(trained, pool, unpaused):
    completions = paused(trained, pool, "abort").result(60)
    assert {each.finish_reason for each in completions} == {"abort"}
    assert [0 < len(each.token_ids) < 40 for each in completions] == [True, True, False]
    for ours, whole in zip(completions, unpaused, strict=True):
        assert ours.token_ids == whole[: len(ours.logprobs)]


def test_an_update_that_waits_for_rollouts_does_not_keep_a_pause_waiting(trained, pool):
    with in_mid_rollout(trained, pool) as call:
        update = call(trained.update_weights, NEW)
        pause = call(trained.pause)
    update.result(), pause.result()
    assert trained._client.status().waiting == 3


def test_after_a_failed_update_no_rollout_resumes_until_the_model_is_whole(trained, pool, unpaused):
    rollouts = paused(trained, pool, "keep")
    version = trained._client.status().weight_version
    with pytest.raises(OSError, match="the disk is gone"):
        trained.update_weights(FailingMidway(), version="half")
    with pytest.raises(RuntimeError, match="failed midway"):
        trained.resume()
    status = trained._client.status()
    assert (status.is_paused, status.waiting, status.weight_version) == (True, 3, version)
    trained.update_weights(OLD)
    trained.resume()
    assert [each.token_ids for each in rollouts.result()] == unpaused


def test_versions_count_the_targets_updates_unless_they_are_named(toy_target, toy_drafter):
    with LLM(toy_target, toy_drafter, **PLAIN | {"tree_budget": 7}) as llm:
        versions = [llm._client.status().weight_version]
        target, draft = {NORM: OLD[NORM]}, {"norm.weight": OLD[NORM]}
        for options in (
            {"source": target},
            {"draft": draft},
            {"source": target, "version": "step 9"},
            {"source": target},
        ):
            llm.update_weights(**options)
            versions.append(llm._client.status().weight_version)
        assert versions == ["0", "1", "1", "step 9", "3"]

        # A repair in two calls: the first is refused, but its target is the one that then serves.
        with pytest.raises(OSError, match="the disk is gone"):
            llm.update_weights(FailingMidway(), draft=draft)
        with pytest.raises(RuntimeError, match="failed midway"):
            llm.update_weights(NEW, version="repaired")
        llm.update_weights(draft=draft)
        assert llm._client.status().weight_version == "repaired"

        with pytest.raises(UserError, match="version must be a string"):
            llm.update_weights(target, version=4)
        with pytest.raises(UserError, match="mode must be one of keep, wait, abort"):
            llm.pause("later")

"""What `LLM` and the server share: the client, and the checks of a request's settings."""

import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.errors import UserError
from tests.support.engines import held_after
from tests.support.servers import ENDLESS

PATH = "/v1/completions"


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(llm, scripted_folder, monkeypatch):
    """Only its process id tells a child apart, and a real fork could hang the test."""
    with held_after(3):
        stream = llm.stream_generate("la-", SamplingParams(max_tokens=2000))
        next(stream)
        with monkeypatch.context() as child:
            child.setattr("kdtree_jax.client.client._engines_process", -1)
            for use in (
                lambda: list(stream),
                lambda: llm.generate("a"),
                lambda: llm.update_weights({}),
                lambda: LLM(scripted_folder, tensor_parallel_size=1),
                llm.reset_prefix_cache,
                llm.warm_up,
            ):
                with pytest.raises(RuntimeError, match="belongs to another process"):
                    use()
    assert llm.generate("It is ")[0].text == "fine in Oslo today."


def test_settings_are_checked_once_however_many_samples_there_are(remote, monkeypatch):
    checked, check = [], SamplingParams.__post_init__
    monkeypatch.setattr(SamplingParams, "__post_init__", lambda p: checked.append(p) or check(p))
    assert len(remote.ok(PATH, ENDLESS | {"max_tokens": 1, "n": 4})["choices"]) == 4
    assert len(checked) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 1e-38}, "from 0.000001 to 1,000,000, got 1e-38"),
        ({"temperature": 1e39}, "from 0 to 1,000,000"),
        ({"stop_token_ids": [7] * 1025}, "1,025 ids, and the limit is 1,024"),
        ({"regex": "a\ud83d"}, "regex holds half of a character"),
        ({"cache_salt": "x" * 1025}, "1,025 characters, and the limit is 1,024"),
    ],
)
def test_extreme_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        SamplingParams(**settings)


def test_the_most_extreme_settings_that_are_allowed_give_tokens(llm):
    each = [
        SamplingParams(
            max_tokens=3,
            min_tokens=3,
            temperature=temperature,
            repetition_penalty=repetition,
            frequency_penalty=-2,
            logit_bias={5: 100, 6: -100},
            logprobs=20,
            **truncation,
        )
        for temperature in (5e-324, 1e-40, 1.2e-38, 1e6)
        for repetition in (1e-6, 1e6)
        for truncation in ({"top_p": 5e-324, "top_k": 2**31 - 1}, {"min_p": 1})
    ]
    assert [len(c.token_ids) for c in llm.generate([[5, 6]] * len(each), each)] == [3] * len(each)


def test_top_p_0_keeps_the_likeliest_token(llm):
    [completion] = llm.generate("It is ", SamplingParams(temperature=100, top_p=0))
    assert completion.text == "fine in Oslo today."

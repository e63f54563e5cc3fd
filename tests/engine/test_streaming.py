"""Streams and stop strings, while whole blocks of eight tokens are accepted."""

import math
from dataclasses import replace

import pytest

from kdtree_jax import load_tokenizer
from kdtree_jax.engine import in_flight, loop
from tests.support import engines
from tests.support.requests import PROMPTS, TWENTY


@pytest.fixture(scope="module")
def decode(toy_target):
    return load_tokenizer(toy_target).decode


def test_a_stream_is_the_text_a_round_at_a_time(perfect, outputs, decode):
    pieces = list(perfect.stream_generate(PROMPTS[1], TWENTY))
    assert "".join(pieces) == decode(outputs[1])
    assert 3 <= len(pieces) <= 4


def test_a_stop_string_ends_one_row_and_frees_its_pages_for_the_next(perfect, outputs, decode):
    """Were the stopped row left running, it would write into the next request's pages."""
    output, text = outputs[1], decode(outputs[1])
    ends = [
        end
        for end in range(2, 19)
        if (stop := decode(output[end - 2 : end]))
        == text[len(decode(output[: end - 2])) :][: len(stop)]
        and stop not in decode(output[: end - 1])
        and not stop.endswith("\ufffd")
    ]
    assert len(ends) > 4
    for end in ends:
        params = replace(TWENTY, stop=decode(output[end - 2 : end]))
        stopped, *others = perfect.generate(PROMPTS[1:4], [params, TWENTY, TWENTY])
        assert (stopped.token_ids, stopped.finish_reason) == (output[:end], "stop")
        assert stopped.text == decode(output[: end - 2])
        assert [other.token_ids for other in others] == outputs[2:4]
        assert "".join(perfect.stream_generate(PROMPTS[1], params)) == stopped.text


def test_rounds_after_a_stop_string_do_not_count(perfect, outputs, decode):
    """The first token comes from prefill, and each round gives eight."""
    rounds = set()
    for end in range(2, 19):
        params = replace(TWENTY, stop=decode(outputs[1][end - 2 : end]))
        [completion] = perfect.generate([PROMPTS[1]], params)
        assert completion.stats.rounds == math.ceil((len(completion.token_ids) - 1) / 8)
        rounds.add(completion.stats.rounds)
    assert rounds >= {1, 2}


def test_streams_and_calls_interleave(perfect, outputs, decode):
    first, second = (perfect.stream_generate(PROMPTS[row], TWENTY) for row in (0, 1))
    beginnings = next(first), next(second)
    assert perfect.generate([PROMPTS[2]], TWENTY)[0].token_ids == outputs[2]
    assert beginnings[1] + "".join(second) == decode(outputs[1])
    assert beginnings[0] + "".join(first) == decode(outputs[0])


def test_a_second_round_ahead_changes_no_token_and_loses_no_page(llm, outputs, monkeypatch):
    """A lone request's plain rounds run so on a GPU. Two of them follow its stop token."""
    unread = []

    def as_on_a_gpu(nodes, on_gpu):
        unread.append(len(steps))
        return in_flight.rounds_ahead(nodes, on_gpu=True)

    steps = engines.when_idle(llm, lambda engine_loop: engine_loop._pipeline.steps)
    monkeypatch.setattr(loop, "rounds_ahead", as_on_a_gpu)
    stop = outputs[1][9]
    [stopped] = llm.generate([PROMPTS[1]], replace(TWENTY, stop_token_ids=[stop]))
    assert stopped.token_ids == outputs[1][: outputs[1].index(stop) + 1]
    [whole] = llm.generate([PROMPTS[2]], TWENTY)
    assert (whole.token_ids, whole.stats.rounds) == (outputs[2], 19)
    assert max(unread) == 3
    engines.assert_nothing_is_left(llm)

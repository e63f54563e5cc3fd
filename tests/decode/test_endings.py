"""Stop tokens, limits and errors, while whole blocks of eight tokens are accepted."""

import numpy as np
import pytest

from kdtree_jax import SamplingParams, Status, decode_round, generate_tokens, prefill
from kdtree_jax.errors import UserError
from tests.support import drafters, probes, toy


@pytest.fixture(scope="module")
def run(weights, prompts, scripts):
    """Three copies of the second prompt, each with its own limit and stop token."""
    scripted = drafters.scripted(weights, scripts)

    def run(*rows, drafting=scripted):
        sampling = [
            SamplingParams(max_tokens=limit, stop_token_ids=[stop], ignore_eos=True)
            for limit, stop in rows
        ]
        state = probes.start(weights, [prompts[1]] * 3, sampling)
        outputs, status = probes.finish(drafting, state, budget=15)
        return list(zip(outputs, status, strict=True))

    return run


def test_the_earliest_ending_wins_at_every_place_in_a_block(run, plain):
    output = plain[1]
    places = [at for at in range(1, 19) if output.index(output[at]) == at]
    assert len(places) > 12
    for at in places:
        assert run((30, output[at]), (at + 1, output[at]), (at, output[at])) == [
            (output[: at + 1], Status.STOP),
            (output[: at + 1], Status.STOP),
            (output[:at], Status.LENGTH),
        ]


def test_a_drafted_but_rejected_stop_token_stops_nothing(run, weights, plain, scripts):
    output = plain[1]
    wrong = (output[1] - 1) % toy.VOCAB  # the likeliest node of the first round
    assert wrong not in output
    misled = drafters.scripted(weights, scripts, ranks=(1, 0, 0, 0, 0, 0, 0))
    assert run((30, wrong), (30, output[0]), (1, wrong), drafting=misled) == [
        (output, Status.LENGTH),
        (output[:1], Status.STOP),
        (output[:1], Status.LENGTH),
    ]


def test_nan_target_logits_end_the_row_without_a_token(run, weights, prompts, plain, scripts):
    output = plain[1]
    at = next(at for at in range(3, 8) if output[at] not in prompts[1] + output[:at])

    def poison(table):
        table[output[at]] = np.nan

    # Only the root is drafted right, so that the NaN row enters the tree as a root alone.
    wrong = drafters.scripted(weights, scripts, ranks=(100,) * drafters.DEPTH)
    poisoned = probes.edited(wrong, "target.embed_tokens.weight", poison)
    unused = next(i for i in range(toy.VOCAB) if i not in output)
    assert run((30, unused), (at + 1, unused), (30, output[at]), drafting=poisoned) == [
        (output[: at + 1], Status.NON_FINITE),
        (output[: at + 1], Status.LENGTH),
        (output[: at + 1], Status.STOP),
    ]


@pytest.mark.parametrize("context", [128, 131])
def test_output_stays_plain_up_to_the_end_of_the_context(context, weights, prompts, plain, scripts):
    """The first row's tree overhangs its last page, next to the second row's first."""
    scripted, order = drafters.scripted(weights, scripts), [prompts[2], prompts[1]]
    state = prefill(scripted, *toy.padded(order), probes.UNSTOPPED, max_model_len=context)
    for _ in range(3):
        state, _, counts = decode_round(scripted, state, budget=15)
    assert state.status.tolist() == [Status.LENGTH, Status.RUNNING]
    assert counts.tolist() == [0, 8]
    ids, room = state.output_ids(25).tolist(), context - len(prompts[2])
    assert ids == [plain[2][:room] + [-1] * (25 - room), plain[1][:25]]


def test_bad_rows_are_reported_and_harm_no_other(weights, prompts, plain):
    ids, lengths = toy.padded([[], [5, toy.VOCAB], [-1], [5], prompts[0]])
    lengths[3] = 99
    ids, lengths, status = generate_tokens(
        weights, ids, lengths, probes.UNSTOPPED, max_tokens=4, budget=0
    )
    assert status.tolist() == [Status.IDLE, *[Status.BAD_PROMPT] * 3, Status.LENGTH]
    assert lengths.tolist() == [0, 0, 0, 0, 4]
    assert ids.tolist() == [[-1] * 4] * 4 + [plain[0][:4]]


def test_static_mistakes_raise(weights):
    arguments = *toy.padded([[1]]), SamplingParams()
    with pytest.raises(UserError, match="needs a drafter"):
        generate_tokens(weights.without_drafter(), *arguments, max_tokens=2, budget=3)
    with pytest.raises(UserError, match="max_model_len must be an integer from 2 to 400"):
        prefill(weights, *arguments, max_model_len=401)
    with pytest.raises(ValueError, match="lengths must have shape"):
        prefill(weights, arguments[0], np.int32([1, 1]), arguments[2], max_model_len=8)

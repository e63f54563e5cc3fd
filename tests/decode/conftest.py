import pytest

from tests.support import probes, toy

# Id 0, the pad id and the mask id are ordinary tokens. The last output crosses into a third page.
PROMPTS = [
    [0, toy.PAD_ID, toy.MASK, 0, toy.PAD_ID],
    toy.prompt(60, seed=1),
    toy.prompt(120, seed=2),
]


@pytest.fixture(scope="session")
def prompts():
    return PROMPTS


@pytest.fixture(scope="session")
def started(weights):
    """The prompts after prefill. A scripted drafter keeps the same cache, so it can go on."""
    return probes.start(weights, PROMPTS)


@pytest.fixture(scope="session")
def plain(weights, started):
    """Thirty tokens of plain decoding for each prompt, checked against the reference."""
    outputs = probes.finish(weights, started, budget=0)[0]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert len(output) == 30
        toy.assert_greedy(prompt, output)
    return outputs


@pytest.fixture(scope="session")
def scripts(plain):
    return [prompt + output for prompt, output in zip(PROMPTS, plain, strict=True)]

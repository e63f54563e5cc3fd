"""In float32, rounds over shared pages give what rounds over separate copies give."""

from dataclasses import replace

import numpy as np
import pytest

from kdtree_jax.runner.model_runner import ModelRunner
from tests.support.requests import PROMPTS, TWENTY


@pytest.mark.parametrize("engine", ["llm", "perfect"], ids=["plain", "trees"])
def test_sharing_changes_no_token_log_probability_or_round(engine, request, monkeypatch):
    llm, open_round = request.getfixturevalue(engine), ModelRunner.open_round
    common_pages = []

    def record(runner, sequences, *rest, **options):
        if len(sequences) == 2:
            common_pages.append(len(set(sequences[0].pages) & set(sequences[1].pages)))
        return open_round(runner, sequences, *rest, **options)

    def run(*salts):
        common_pages.clear()
        settings = {"temperature": 0}, {"temperature": 1, "seed": 5}
        params = [
            replace(TWENTY, logprobs=True, cache_salt=salt, **each)
            for salt, each in zip(salts, settings, strict=True)
        ]
        return llm.generate([PROMPTS[2]] * 2, params), set(common_pages)

    monkeypatch.setattr(ModelRunner, "open_round", record)
    (together, shared), (apart, not_shared) = run("both", "both"), run("one", "other")
    assert (shared, not_shared) == ({2}, {0})
    assert together[0].token_ids != together[1].token_ids
    for ours, theirs in zip(together, apart, strict=True):
        assert (ours.token_ids, ours.stats.rounds) == (theirs.token_ids, theirs.stats.rounds)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)

"""What each release promised, as `record.py` recorded it from that release."""

import json
from pathlib import Path

import numpy as np
import pytest

from kdtree_jax import generate
from tests.released import calls, interface

# Oldest first. The first is commit 9bfc0b6. The second is named by its commit, since it also
# called itself 0.1.0.
RELEASES = [Path(__file__).parent / name for name in ("0.1.0", "d6ff5e1")]


@pytest.fixture(scope="module")
def current():
    return json.loads(json.dumps(interface.interface()))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release):
    return json.loads((release / "interface.json").read_text())


def tokens_of(release):
    return json.loads((release / "tokens.json").read_text())


def positional(parameters):
    return [name for name, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]


def test_every_released_call_still_binds(recorded, current):
    for function, old in recorded["signatures"].items():
        new = current["signatures"][function]
        assert positional(new)[: len(positional(old))] == positional(old), function
        old_defaults = {name: default for name, _, default in old}
        new_defaults = {name: default for name, kind, default in new if "VAR_" not in kind}
        for name, kind, default in old:
            if "VAR_" in kind:
                assert kind in [kind for _, kind, _ in new], (function, name)
            else:
                assert name in new_defaults, (function, name)
                assert default in (None, new_defaults[name]), (function, name)
        required = {name for name, default in new_defaults.items() if default is None}
        assert required <= old_defaults.keys(), function


@pytest.mark.parametrize("section", ["statuses", "stats"])
def test_every_released_field_remains(section, recorded, current):
    assert recorded[section].items() <= current[section].items()


def test_every_released_command_line_still_parses(recorded, current):
    for flag, old in recorded["flags"].items():
        new = current["flags"][flag]
        assert new["default"] == old["default"], flag
        assert set(old["values"]) <= set(new["values"]), flag
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), flag
    commands_then = {flag.rpartition(" ")[0] for flag in recorded["flags"]}
    for flag, new in current["flags"].items():
        if new["required"] and flag.rpartition(" ")[0] in commands_then:
            assert recorded["flags"][flag]["required"], flag


def test_converted_checkpoints_open_and_seeds_keep_their_tokens(release):
    tokens = tokens_of(release)
    token_ids, logprobs = (each[: len(tokens["ids"])] for each in calls.through_llm(release))
    assert token_ids == tokens["ids"]
    for ours, theirs in zip(logprobs, tokens["logprobs"], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_pure_loop_keeps_them_too():
    assert calls.through_the_pure_loop(RELEASES[-1]) == tokens_of(RELEASES[-1])["ids"]


@pytest.mark.filterwarnings("ignore:.*is of format version 1")
def test_resume_finishes_a_half_written_results_file(release, tmp_path):
    *whole, torn, last = (release / "results.jsonl").read_text().splitlines(keepends=True)
    output = tmp_path / "results.jsonl"
    output.write_text("".join(whole) + torn[:60])
    assert generate.main([*calls.batch_flags(release, output), "--resume"]) == 0
    finished = output.read_text().splitlines(keepends=True)
    assert finished[:-2] == whole
    for line, old_line in zip(finished[-2:], [torn, last], strict=True):
        ours, theirs = json.loads(line), json.loads(old_line)
        del theirs["format_version"]
        assert theirs.pop("stats").keys() <= ours["stats"].keys()
        assert ours["logprobs"] == pytest.approx(theirs.pop("logprobs"), abs=1e-4)
        assert {key: ours[key] for key in theirs} == theirs

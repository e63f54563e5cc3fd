"""What release 0.1.0 (commit 9bfc0b6) promised, as `record.py` recorded it from that release."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.released import calls, interface
from tests.support import commands

RELEASE = Path(__file__).parent / "0.1.0"
RECORDED = json.loads((RELEASE / "interface.json").read_text())
TOKENS = json.loads((RELEASE / "tokens.json").read_text())


@pytest.fixture(scope="module")
def current():
    return json.loads(commands.python("-m", interface.__name__).stdout)


def positional(parameters):
    return [name for name, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]


def test_every_released_call_still_binds(current):
    for function, old in RECORDED["signatures"].items():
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
def test_every_released_field_remains(section, current):
    assert RECORDED[section].items() <= current[section].items()


def test_every_released_command_line_still_parses(current):
    for flag, old in RECORDED["flags"].items():
        new = current["flags"][flag]
        assert new["default"] == old["default"], flag
        assert set(old["values"]) <= set(new["values"]), flag
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), flag
    commands_then = {flag.rpartition(" ")[0] for flag in RECORDED["flags"]}
    for flag, new in current["flags"].items():
        if new["required"] and flag.rpartition(" ")[0] in commands_then:
            assert RECORDED["flags"][flag]["required"], flag


def test_converted_checkpoints_open_and_seeds_keep_their_tokens():
    token_ids, logprobs = calls.through_llm(RELEASE)
    assert token_ids == TOKENS["ids"]
    for ours, recorded in zip(logprobs, TOKENS["logprobs"], strict=True):
        np.testing.assert_allclose(ours, recorded, atol=1e-4, rtol=0)


def test_the_pure_loop_keeps_them_too():
    assert calls.through_the_pure_loop(RELEASE) == TOKENS["ids"]


def test_resume_finishes_a_half_written_results_file(tmp_path):
    lines = (RELEASE / "results.jsonl").read_text().splitlines(keepends=True)
    output = tmp_path / "results.jsonl"
    output.write_text("".join(lines[:4]) + lines[4][:60])
    commands.python(*calls.batch_command(RELEASE, output), "--resume")
    finished = output.read_text().splitlines(keepends=True)
    assert finished[:4] == lines[:4]
    for ours, recorded in zip(map(json.loads, finished), map(json.loads, lines), strict=True):
        assert recorded.pop("stats").keys() <= ours["stats"].keys()
        assert ours["logprobs"] == pytest.approx(recorded.pop("logprobs"), abs=1e-4)
        assert {key: ours[key] for key in recorded} == recorded

import json
import re

import numpy as np
import pytest

from kdtree_jax import SamplingParams, convert
from kdtree_jax.cli import prompts_file
from kdtree_jax.cli.prompts_entry import make_entry
from kdtree_jax.cli.results_file import Job
from kdtree_jax.client.client import EngineClient
from kdtree_jax.engine.request import Request
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.fingerprint import Fingerprint
from tests.support import draws, toy
from tests.support.commands import SMALL

RECORDS = [
    {"id": "007", "prompt": " né\u2028e ", "max_tokens": 9.0},
    {"prompt_ids": [1, 2, 3], "id": 2},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    {"prompt_ids": [4], "stop": ["x"], "temperature": 1, "seed": 5, "logprobs": True},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
# Written by format version 1, for the prompt [1, 2, 3] with max_tokens 3.
STORED_RESULT = (
    '{"format_version": 1, "index": 0, "id": null, "request_hash": "4a8d729f1d7c1b25", '
    '"text": "abc", "token_ids": [97, 98, 99], "finish_reason": "length", "reasoning": null, '
    '"stats": {}}\n'
)


def astuple(entry):
    return entry.id, entry.kind, entry.prompt, entry.params


def read(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return [astuple(entry) for entry in prompts_file.read(path, SamplingParams())]


@pytest.fixture
def batch(run, toy_target, tmp_path):
    def batch(text, *flags):
        (tmp_path / "in.jsonl").write_text(text)
        files = "--prompts-file", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
        return run("--model", toy_target, *SMALL, *files, *flags)

    return batch


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Blueprint, "load", lambda *_: pytest.fail("the model was loaded"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("text", ["\r\n" + "\r\n \r\n".join(LINES), json.dumps(RECORDS, indent=1)])
def test_saved_variants_read_like_the_clean_file(text, name, encoding, tmp_path):
    clean = read(tmp_path / "clean.jsonl", "\n".join(LINES) + "\n")
    assert clean[0] == ("007", "prompt", " né\u2028e ", SamplingParams(max_tokens=9))
    assert read(tmp_path / name, text, encoding) == clean


def test_plain_lines_stay_text(tmp_path):
    entries = read(tmp_path / "a.txt", "  [1, 2]\r\n\r\n42\x0c{}\n")
    assert [entry[2] for entry in entries] == ["  [1, 2]", "42\x0c{}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a",}', "not valid JSON"),
        ("7", "expected an object"),
        ('{"promt": "a"}', "unknown key 'promt'"),
        ('{"prompt": "a", "prompt_ids": [1]}', "exactly one of"),
        ('{"prompt": 5}', "prompt must be a non-empty string"),
        ('{"prompt_ids": [999]}', "from 0 to 319, got 999"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens must be"),
        ('{"prompt": "a", "seed": 1e19}', "seed must be an integer"),
        ('{"messages": [{"role": "USER", "content": "Hi"}]}', "has the role 'USER'"),
        ('{"messages": ["Hi"]}', "must be a dict with a role"),
    ],
)
def test_a_bad_line_is_numbered_before_the_model_loads(line, message, batch, no_loading):
    status, _, err = batch(f"{LINES[1]}\n\n{line}\n")
    assert status == 2
    assert re.fullmatch(rf"error: .*in\.jsonl, line 3.*{re.escape(message)}.*\n", err)


def test_results_come_in_order_and_resume_loses_and_doubles_nothing(batch, tmp_path, monkeypatch):
    def results():
        lines = map(json.loads, output.read_text().splitlines())
        return [{key: value for key, value in line.items() if key != "stats"} for line in lines]

    def interrupted_after_two(self, requests):
        completions = complete(self, requests)
        yield from (next(completions), next(completions))
        assert len(results()) == 2  # they were flushed as they came
        raise KeyboardInterrupt

    output, text, complete = tmp_path / "out.jsonl", "\n".join(LINES), EngineClient.results
    assert batch(text)[:2] == (0, "")
    clean = results()
    assert [(line["index"], line["id"]) for line in clean] == [
        (0, "007"),
        (1, 2),
        (2, None),
        (3, None),
    ]
    assert [len(line["token_ids"]) for line in clean] == [9, 3, 1, 3]
    toy.assert_greedy([1, 2, 3], clean[1]["token_ids"])
    params = SamplingParams(temperature=1, seed=5)
    draws.assert_sampled([4], clean[3]["token_ids"], params, clean[3]["logprobs"])

    output.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(EngineClient, "results", interrupted_after_two)
        assert batch(text)[0] == 130
    output.write_bytes(output.read_bytes()[:-20])  # as a kill in mid-write would leave it
    assert batch(text, "--resume")[0] == 0
    resumed = results()
    assert resumed[3].pop("logprobs") == pytest.approx(clean[3].pop("logprobs"), abs=1e-4)
    assert resumed == clean


@pytest.mark.parametrize(
    ("existing", "flags", "status", "message"),
    [
        (STORED_RESULT, ["--resume"], 0, "cannot check that this is the same model"),
        (STORED_RESULT, [], 2, "pass --resume"),
        (STORED_RESULT, ["--resume", "--max-tokens", 4], 2, "another prompt or other settings"),
        (STORED_RESULT * 2, ["--resume"], 2, "line 2 answers another prompt"),
        (STORED_RESULT.replace(": 1,", ": 3,"), ["--resume"], 2, "format version 1 or 2"),
        (STORED_RESULT.replace("\n", "\r") * 2, ["--resume"], 2, "not valid JSON: Extra data"),
        ("my notes", ["--resume"], 2, "not valid JSON"),
    ],
)
def test_an_existing_file_is_never_damaged(
    existing, flags, status, message, batch, tmp_path, no_loading
):
    (tmp_path / "out.jsonl").write_text(existing)
    result = batch('{"prompt_ids": [1, 2, 3]}', *flags)
    assert result[0] == status and message in result[2]
    assert (tmp_path / "out.jsonl").read_bytes() == existing.encode()


def test_a_whole_last_line_is_kept_without_its_line_break(batch, tmp_path, no_loading):
    (tmp_path / "out.jsonl").write_text(STORED_RESULT.strip())
    assert batch('{"prompt_ids": [1, 2, 3]}', "--resume")[0] == 0
    assert (tmp_path / "out.jsonl").read_text() == STORED_RESULT


@pytest.mark.parametrize(
    ("field", "status"), [({"guided_json": None}, 0), ({"guided_regex": "a+"}, 2)]
)
def test_an_old_line_stands_unless_it_ignored_a_setting(field, status, batch, tmp_path, no_loading):
    (tmp_path / "out.jsonl").write_text(
        json.dumps(json.loads(STORED_RESULT) | {"extra": field}) + "\n"
    )
    assert batch(json.dumps({"prompt_ids": [1, 2, 3]} | field), "--resume")[0] == status


def test_resume_takes_the_same_model_under_any_name_and_no_other(batch, toy_target, tmp_path):
    output, text = tmp_path / "out.jsonl", '{"prompt_ids": [1, 2, 3]}\n' * 2
    assert batch(text)[0] == 0
    whole = output.read_text()
    first = whole.splitlines(keepends=True)[0]
    tuned = toy.target_tensors()
    tuned["model.layers.2.mlp.experts.3.down_proj.weight_packed"][0, 0] ^= 1
    toy.write_tokenizer(toy.write_like_kimi(tmp_path / "tuned", toy.TARGET, tuned))
    rescaled = toy.TARGET | {"rope_theta": 9.0}
    toy.write_tokenizer(toy.write_like_kimi(tmp_path / "rope", rescaled, toy.target_tensors()))
    for written, flags, difference in [
        (first, ["--model", tmp_path / "tuned"], "had the weights"),
        (whole, ["--model", tmp_path / "tuned"], "had the weights"),
        (first, ["--model", tmp_path / "rope"], "had the config"),
        (first, ["--dtype", "bfloat16"], "pass --dtype float32"),
    ]:
        output.write_text(written)
        status, _, err = batch(text, "--resume", *flags)
        assert (status, output.read_text()) == (2, written)
        assert "line 1 is from another model" in err and difference in err
    in_fp8 = first.replace('"dtype"', '"kv_cache_dtype": "fp8", "dtype"')
    for written, ours, theirs in (in_fp8, "auto", "fp8"), (first, "fp8", "auto"):
        output.write_text(written)
        status, _, err = batch(text, "--resume", "--kv-cache-dtype", ours)
        assert (status, output.read_text()) == (2, written)
        assert f"pass --kv-cache-dtype {theirs}" in err

    convert.main(["--hf-path", str(toy_target), "--output", str(tmp_path / "converted")])
    assert batch(text, "--resume", "--model", tmp_path / "converted")[0] == 0
    one, two = map(json.loads, output.read_text().splitlines())
    assert one["token_ids"] == two["token_ids"]
    assert two["model"] == one["model"] | {"name": str(tmp_path / "converted")}


def test_a_fingerprint_sees_any_row_of_a_large_weight_and_keeps_its_value():
    def of(array):
        (fingerprint := Fingerprint()).add("table", array)
        return str(fingerprint)

    table = (np.arange(5000 * 512) % 251).reshape(5000, 512).astype(np.float32)
    assert of(table) == of(table.astype(toy.BF16)) == "362e892f915708ad"
    table[1234] += 1
    assert of(table) != "362e892f915708ad"


def test_the_hash_follows_a_schemas_order_and_the_choice_of_tool():
    def hash_of(**fields):
        entry = make_entry("", {"prompt": "a", **fields}, SamplingParams())
        return Job(entry, Request([1], entry.params)).hash()

    tools = [{"name": "f"}]
    hashes = [
        hash_of(json_schema={"properties": {"a": {}, "b": {}}}),
        hash_of(json_schema={"properties": {"b": {}, "a": {}}}),
        hash_of(tools=tools),
        hash_of(tools=tools, tool_choice="required"),
    ]
    assert len(set(hashes)) == 4


def test_results_are_valid_json_and_resume_notices_a_changed_label(batch, tmp_path):
    entry = '{"id": NaN, "prompt_ids": [1, 2, 3], "answer": [Infinity, "é"]}'
    assert batch(entry)[0] == 0
    written = (tmp_path / "out.jsonl").read_text()
    result = json.loads(written, parse_constant=pytest.fail)
    assert (result["id"], result["extra"]) == (None, {"answer": [None, "é"]})
    assert batch(entry, "--resume")[0] == 0
    for old, new, message in ("NaN", "7", "the id None, but"), ("é", "e", "has the extra"):
        status, _, err = batch(entry.replace(old, new), "--resume")
        assert status == 2 and message in err
    assert (tmp_path / "out.jsonl").read_text() == written

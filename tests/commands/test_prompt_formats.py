"""Each format of a prompts file, as people and programs save it."""

import json

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.cli import prompts_file
from kdtree_jax.errors import UserError

TABLE = 'id,prompt,max_tokens,answer\n007,"Hé, ""you""",8,04\n2,"def f():\n  return",,\n'
TWO = [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}]


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return prompts_file.read(tmp_path / name, SamplingParams())

    return read


@pytest.mark.filterwarnings("ignore:.*above the header")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TABLE),
        ("a.CSV", TABLE.replace("\n", "\r\n") + ",,,\r\n"),
        ("a.csv", TABLE.replace(",", ";").replace("Hé;", "Hé,")),
        ("a.tsv", TABLE.replace(",", "\t").replace("Hé\t", "Hé,")),
        ("a.csv", "sep=,\nMy prompts,,\n\n" + TABLE.replace(",8,", ",8.0,")),
        ("a.csv", TABLE.replace("id,prompt,max_tokens", "ID,Prompt ,Max Tokens")),
        ("a.csv", TABLE.replace(",", ", ").replace("Hé,  ", "Hé, ")),
        ("a.csv", TABLE.replace("\n2,", "\n\ufeffid,prompt,max_tokens,answer\n2,")),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "title", "header", "spaces", "joined"],
)
def test_a_table_reads_the_same_however_it_was_saved(name, text, encoding, read):
    assert [(e.id, e.prompt, e.params.max_tokens, e.extra) for e in read(name, text, encoding)] == [
        ("007", 'Hé, "you"', 8, {"answer": "04"}),
        ("2", "def f():\n  return", 256, {"answer": ""}),
    ]


def test_cells_have_their_settings_types(read):
    header = "prompt\tstop\ttemperature\tlogprobs\tseed\n"
    first, second = read("a.tsv", f'{header}42\t["a", "\\n"]\t.5\tTRUE\t{2**63 + 1}\nb\t[END]')
    settings = {"temperature": 0.5, "logprobs": True, "seed": 2**63 + 1}
    assert (first.prompt, first.params) == ("42", SamplingParams(stop=["a", "\n"], **settings))
    assert second.params == SamplingParams(stop="[END]")
    [european] = read("a.csv", "prompt;top_p;temperature\na;0,955;1,5")
    assert european.params == SamplingParams(top_p=0.955, temperature=1.5)
    assert len(read("a.csv", f"id,prompt\n1,{'x' * 200_000}")[0].prompt) == 200_000


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", 'prompt\nWell, bye,\n"a,\nb"\n', ["Well, bye,", "a,\nb"]),
        ("a.csv", "Prompt,,\nOne,,\nTwo; three,,\n", ["One", "Two; three"]),
        ("a.txt", "\ufeffOne\n\ufeffTwo\n", ["One", "Two"]),
        ("a.txt", "Prompt, then answer\n", ["Prompt, then answer"]),
        ("a.json", json.dumps(TWO[0], indent=2), ["a"]),
        ("a.jsonl", "\n".join(json.dumps(each, indent=2) for each in TWO), ["a", "b"]),
        ("a.jsonl", "".join(f"\ufeff{json.dumps(each)}\r\n" for each in TWO), ["a", "b"]),
    ],
)
def test_the_prompts_of_other_files(name, text, prompts, read):
    assert [entry.prompt for entry in read(name, text)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,question\n1,Hi\n", r"no column named prompt.*\['id', 'question'\]"),
        ("a.csv", "id;question\n1;Hi\n", "no column named prompt"),
        ("a.csv", "\nQuestion\nWhy?\n", r"no column named prompt, and line 2 holds \['Question'"),
        ("a.csv", "prompt\na\nprompt\nb\n", "line 3 repeats the header"),
        ("a.txt", "Prompt\nWhy?\n", "starts with a table's header"),
        ("a.txt", '[\n "Why?",\n "How?"\n]', "item 1: expected an object"),
        ("a.csv", "prompt,num_beams\na,4\n", "line 2: num_beams is 4, and only 1"),
        ("a.csv", "prompt,n\na,1.000\n", "line 2: n must be an integer"),
        ("a.csv", "id,prompt\n1,Hi, you\n", "line 2 has 3 cells, but the header has 2"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,you\n', "line 2: its quotes do not pair up"),
        ("a.csv", "id,prompt\n1,\n", "line 2 has no prompt"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("a.csv", "Mine\nprompt\na\n", "line 1 is above the header"),
        ("a.csv", "prompt;max_tokens\na;1.000\n", "line 2: max_tokens .* got '1.000'"),
        ("a.csv", "prompt,seed\na,1.23457E+11\n", "line 2: seed must be an integer"),
        ("a.csv", "prompt;temperature\na;1,200\n", "line 2: temperature .* got '1,200'"),
        ("a.csv", "prompt,stop\na,['x']\n", "line 2: stop is not valid JSON"),
        ("a.txt", "id\tprompt\n1\tHi\n", "name it .csv or .tsv"),
        ("a.json", '{"prompts": ["a"]}', "unknown key 'prompts'; use prompt"),
        ("a.json", '{"question": "a"}', r"exactly one of .*; it has \['question'\]"),
        ("a.json", '{"prompt": "a", "x": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ("a.json", '{"prompt_ids": [1], "tools": [{}]}', "tools needs messages"),
        ("a.json", '{"prompt": "a", "best_of": 4}', "best_of is 4, and only 1 is supported"),
        ("a.json", '{"url": "/v1/embeddings", "body": {}}', "url must be one of"),
        ("a.json", '{"body": {"prompt": "a", "suffix": "b"}}', "'suffix' is not supported"),
    ],
    ids=lambda value: value[:24],
)
def test_what_could_be_misread_is_refused(name, text, message, read):
    with pytest.raises(UserError, match=message):
        read(name, text)


def test_a_legacy_encoding_is_refused_with_its_line(read):
    with pytest.raises(UserError, match="line 2: not UTF-8"):
        read("a.csv", TABLE, "cp1252")


@pytest.mark.parametrize(
    "key",
    ["temprature", "maxTokens", "max_token", "topp", "Seed", "max_new_tokens", "stops", "tool"],
)
def test_a_near_miss_of_a_setting_is_an_error(key, read):
    with pytest.raises(UserError, match=f"unknown key '{key}'; use "):
        read("a.jsonl", json.dumps({"prompt": "a", key: 1}))


@pytest.mark.parametrize(
    "field",
    [
        {"bad_words": ["import"]},
        {"useBeamSearch": True},
        {"no_repeat_ngram_size": 2},
        {"allowed_token_ids": [1]},
        {"truncation_side": "right"},
        {"thinking_budget": 5},
        {"add_generation_prompt": False},
        {"multi_modal_data": {"image": "a.png"}},
        {"structured_outputs": {"grammar": 'root ::= "a"'}},
        {"structured_output": {"regex": "a"}},
        {"grammar": 'root ::= "a"'},
        {"thinking": False},
        {"parameters": {"max_new_tokens": 5}},
        {"extra_body": {"top_k": 5}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_another_engines_setting_is_refused_by_name(field, read):
    with pytest.raises(UserError, match=f"line 1: .*{next(iter(field))}"):
        read("a.jsonl", json.dumps({"prompt": "a"} | field))


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        ({"guided_json": {"type": "integer"}}, {"json_schema": {"type": "integer"}}),
        ({"guided_json": '{"type": "integer"}'}, {"json_schema": {"type": "integer"}}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"structured_outputs": {"regex": "a+", "choice": None}}, {"regex": "a+"}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"num_return_sequences": 3}, {"n": 3}),
        ({"guided_choice": ["yes", "no"]}, {"choice": ["yes", "no"]}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"choice": ["yes", "no"]}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"thinking_token_budget": 5.0}, {"thinking_token_budget": 5}),
    ],
)
def test_another_engines_name_for_our_setting_is_obeyed(field, settings, read):
    [entry] = read("a.jsonl", json.dumps({"prompt": "a"} | field))
    assert (entry.params, entry.extra) == (SamplingParams(**settings), {})


def test_other_fields_pass_through(read):
    names = "answer topic step speed prompt_id task_id idx type level source num_tokens"
    names += " choice choices choice_a choice1 prompt_tokens thinking_tokens"
    extra = dict.fromkeys(names.split(), 1) | {"notes": None, "thinking": "Hm", "grammar": 4}
    extra |= {"options": {"choice": "A"}, "bad_words": [], "num_beams": 1.0}
    [entry] = read("a.jsonl", json.dumps({"prompt": "a", "best_of": 1} | extra))
    assert entry.labels == {"id": None, "extra": extra}


def test_a_column_named_choice_is_data(read):
    [entry] = read("a.csv", "prompt,Choice\na,02\n")
    assert (entry.params, entry.extra) == (SamplingParams(), {"Choice": "02"})
    with pytest.warns(UserWarning, match="name it guided_choice"):
        [entry] = read("a.jsonl", json.dumps({"prompt": "a", "choice": ["yes", "no"]}))
    assert (entry.params, entry.extra) == (SamplingParams(), {"choice": ["yes", "no"]})


def test_openais_batch_requests(read):
    messages = [{"role": "user", "content": "Hi"}]
    bodies = [
        {"model": "m", "messages": messages, "max_completion_tokens": 8, "n": 1, "stream": False},
        {"prompt": "Hi", "stop": "."},
        {"prompt": [1, 2]},
    ]
    urls = ["/v1/chat/completions", "/v1/completions", "/v1/completions"]
    lines = [
        json.dumps({"custom_id": "r", "method": "POST", "url": url, "body": body})
        for url, body in zip(urls, bodies, strict=True)
    ]
    assert [(e.id, e.kind, e.prompt, e.params) for e in read("a.jsonl", "\n".join(lines))] == [
        ("r", "messages", messages, SamplingParams(max_tokens=8)),
        ("r", "raw", "Hi", SamplingParams(stop=".")),
        ("r", "prompt_ids", [1, 2], SamplingParams()),
    ]


def test_entries_may_constrain_their_answers_and_calls(read):
    schema = {"type": "integer"}
    as_openai = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    calls = {"tools": [{"name": "f"}], "tool_choice": "required", "parallel_tool_calls": False}
    records = [
        {"json_schema": schema, "tool_choice": "auto", "parallel_tool_calls": True},
        {"response_format": as_openai},
        {"response_format": {"type": "text"}, "regex": "a+"},
        calls,
    ]
    entries = read("a.json", json.dumps([{"prompt": "a", **record} for record in records]))
    assert [entry.params.json_schema for entry in entries] == [schema, schema, None, None]
    assert [entry.chat_options for entry in entries] == [{}, {}, {}, calls]
    assert entries[2].params.regex == "a+"
    [row] = read("a.tsv", f"prompt\tjson_schema\ttool_choice\na\t{json.dumps(schema)}\trequired")
    assert (row.params.json_schema, row.chat_options) == (schema, {"tool_choice": "required"})
    assert read("a.tsv", "prompt\tcache_salt\na\t007")[0].params.cache_salt == "007"
    assert read("a.tsv", "prompt\tregex\na\t[1]")[0].params.regex == "[1]"

"""Outputs on their way to reasoning, text and calls."""

import json
import random
import re

import pytest

from kdtree_jax.text.transcript import Transcript
from tests.support.families import tool

TOOLS = [tool("get-time"), tool("fs.read")]
ASK = [{"role": "user", "content": "Hi"}]
OPEN = "<|tool_calls_section_begin|>"
SHUT = "<|tool_calls_section_end|>"


def kimi_call(call_id, arguments):
    return f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


def qwen_call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def start(tokenizer, stops=(), tools=TOOLS):
    prompt = tokenizer.apply_chat_template(ASK)
    return Transcript(tokenizer, stops, prompt, chat=True, tools=tools)


def read(tokenizer, chunks, **options):
    """Reasoning, text, calls and tokens used. The streamed pieces must join to the same."""
    transcript = start(tokenizer, **options)
    pieces = []
    used = 0
    for chunk in chunks:
        used += transcript.extend(chunk)
        pieces.append(transcript.take())
    transcript.close()
    pieces.append(transcript.take())
    assert "".join(piece.reasoning for piece in pieces) == (transcript.reasoning or "")
    assert "".join(piece.text for piece in pieces) == transcript.text
    assert [call for piece in pieces for call in piece.tool_calls] == transcript.tool_calls
    calls = [(call.name, call.arguments) for call in transcript.tool_calls]
    return transcript.reasoning, transcript.text, calls, used


def cut(ids, rng):
    ends = sorted(rng.choices(range(len(ids) + 1), k=rng.randint(1, len(ids) + 1)))
    return [ids[begin:end] for begin, end in zip([0, *ends], [*ends, len(ids)], strict=True)]


TIME = ("get-time", '{"zone":"東京", "n": 1.10}')
READ = ("fs.read", "{}")
KIMI_TIME = kimi_call("functions.get-time:0", TIME[1])
QWEN_TIME = qwen_call(f'{{"name": "get-time", "arguments": {TIME[1]}}}')
LLAMA_TIME = f'{{"name": "get-time", "parameters": {TIME[1]}}}'
CASES = {
    "kimi": [
        (
            f"Hm</think>So.{OPEN}{KIMI_TIME}{kimi_call('fs.read:1', '')}{SHUT}",
            "Hm",
            "So.",
            TIME,
            READ,
        ),
        (f"Hm{OPEN} {KIMI_TIME}\n{SHUT}</think>", "Hm", "", TIME),
        (f"</think>{KIMI_TIME}", "", "", TIME),
        ("Cut in mid-thought é", "Cut in mid-thought é", ""),
        (f"</think>{OPEN}{KIMI_TIME}" + kimi_call("f:1", "{}")[:-17], "", "f:1 {}", TIME),
        (f"</think>{OPEN}{kimi_call('f:0', '{1}')}{KIMI_TIME}{SHUT}", "", "f:0 {1}", TIME),
        (f"</think>{OPEN}{kimi_call('f:0', '[1]')}{SHUT}", "", "f:0 [1]"),
        ("</think>" + kimi_call("f:0", '{"a": NaN}'), "", 'f:0 {"a": NaN}'),
        ("</think>" + kimi_call("0", "{}"), "", "0 {}"),
        ("</think>" + kimi_call("f:0", '{"a": "</think>"}'), "", "", ("f", '{"a": "</think>"}')),
        (f"</think><|tool_call_begin|>f:0{KIMI_TIME}<|tool_call_end|>{SHUT}", "", "f:0", TIME),
    ],
    "qwen3": [
        (f"<think>\nHm\n</think>\n\nSo.\n{QWEN_TIME}\n{QWEN_TIME}", "\nHm\n", "So.", TIME, TIME),
        (f"<think>Try {QWEN_TIME}?</think>{QWEN_TIME}\n", f"Try {QWEN_TIME}?", "", TIME),
        (f"<think>{QWEN_TIME}", QWEN_TIME, ""),
        (qwen_call('{"arguments": "{}", "name": "fs.read"}'), None, "", READ),
        (qwen_call('{"name": "fs.read"}'), None, "", READ),
        (qwen_call('{"name": "f", "args": {}}'), None, '\n{"name": "f", "args": {}}\n'),
        (qwen_call('{"name": "f"} and'), None, '\n{"name": "f"} and\n'),
        ('<tool_call>{"name": "f", "arguments": {}}', None, '{"name": "f", "arguments": {}}'),
        ("Two\n\nlines\n", None, "Two\n\nlines\n"),
    ],
    "llama": [
        (LLAMA_TIME, None, "", TIME),
        (f"<|python_tag|>{LLAMA_TIME}<|eom_id|>", None, "", TIME),
        (f"So.<|python_tag|>{LLAMA_TIME}; {LLAMA_TIME}", None, "So.", TIME, TIME),
        ('\n{ "type": "function", "name": "fs.read", "parameters": {}}', None, "", READ),
        (LLAMA_TIME[:-1], None, LLAMA_TIME[:-1]),
        ('{"name": "Ada", "parameters": {}}', None, '{"name": "Ada", "parameters": {}}'),
        (' {"names": 1}', None, ' {"names": 1}'),
        (f"Try {LLAMA_TIME}", None, f"Try {LLAMA_TIME}"),
    ],
}


@pytest.mark.parametrize(("name", "case"), [(n, case) for n in CASES for case in CASES[n]])
def test_an_output_reads_right_however_it_is_cut(name, case, family):
    output, reasoning, text, *calls = case
    ids = family(name).encode(output, allow_special=True)
    rng = random.Random(0)
    for chunks in ([ids], [[each] for each in ids], *(cut(ids, rng) for _ in range(10))):
        assert read(family(name), chunks) == (reasoning, text, calls, len(ids))


@pytest.mark.parametrize("name", CASES)
def test_damaged_outputs_read_the_same_in_any_chunks_and_pass_off_nothing(name, family):
    tokenizer = family(name)
    rng = random.Random(1)
    outputs = [tokenizer.encode(case[0], allow_special=True) for case in CASES[name]]
    markers = [marker.name for marker in tokenizer.call_format.markers]
    with_calls = stopped = 0
    for _ in range(600):
        ids = [each for output in rng.choices(outputs, k=rng.randint(1, 2)) for each in output]
        for _ in range(rng.randint(0, 3)):
            place = rng.randrange(len(ids))
            ids[place : place + rng.randint(0, 2)] = [rng.choice(rng.choice(outputs))]
        stops = rng.choice([(), (), ("o.", "\n\n"), ('": ', "東")])
        whole = read(tokenizer, [ids], stops=stops)
        assert read(tokenizer, cut(ids, rng), stops=stops) == whole
        reasoning, text, calls, used = whole
        unmarked = f"{reasoning}{text}" if tokenizer.call_format.call_ends_thought else text
        assert not any(marker in unmarked for marker in markers)
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
        with_calls += bool(calls)
        stopped += used < len(ids)
    assert with_calls > 30 and stopped > 10


@pytest.mark.parametrize("name", ["kimi", "qwen3"])
def test_no_prefix_of_a_call_is_a_call(name, family):
    ids = family(name).encode({"kimi": KIMI_TIME, "qwen3": QWEN_TIME}[name], allow_special=True)
    counts = [len(read(family(name), [ids[:end]])[2]) for end in range(len(ids) + 1)]
    assert counts == [0] * len(ids) + [1]


def test_markers_spelled_in_ordinary_tokens_are_text_and_real_ones_never_are(family):
    qwen = family("qwen3")
    assert read(qwen, [qwen.encode(QWEN_TIME)])[1:3] == (QWEN_TIME, [])
    ids = qwen.encode(QWEN_TIME, allow_special=True)
    assert read(qwen, [ids], tools=())[1:3] == (re.sub("</?tool_call>", "", QWEN_TIME), [])
    ids = family("kimi").encode(f"Hm{OPEN}.</think>So{OPEN}.", allow_special=True)
    assert read(family("kimi"), [ids], tools=())[:3] == ("Hm.", "So.", [])


def test_stop_strings_spare_calls_and_a_call_is_streamed_once_it_ends(family):
    kimi = family("kimi")
    transcript = start(kimi, stops=["zone", ". "])
    transcript.extend(kimi.encode(f"Hm</think>So.{OPEN}{KIMI_TIME}", allow_special=True))
    reasoning, text, [call] = transcript.take()
    assert (reasoning, text, call.name, transcript.stopped) == ("Hm", "So.", "get-time", False)
    assert transcript.reasoning_tokens == 3
    assert transcript.finish_reason("stop") == "tool_calls"
    assert transcript.finish_reason("length") == "length"


def test_llamas_text_is_streamed_as_soon_as_it_cannot_be_a_call(family):
    transcript = start(family("llama"))
    transcript.extend(family("llama").encode('{"na'))
    assert not any(transcript.take())
    transcript.extend(family("llama").encode("p"))
    assert transcript.take().text == '{"nap'


def test_ids_are_unique_and_a_bare_count_names_the_only_tool(family):
    ids = family("kimi").encode(kimi_call("0", "{}") * 2, allow_special=True)
    calls = []
    for _ in range(2):
        transcript = start(family("kimi"), tools=TOOLS[:1])
        transcript.extend(ids)
        calls += transcript.tool_calls
    assert [call.name for call in calls] == ["get-time"] * 4
    assert len({call.id for call in calls}) == 4


@pytest.mark.parametrize("name", CASES)
def test_the_next_prompt_repeats_the_turn_so_that_it_can_hit_the_cache(name, family, real_template):
    tokenizer = family(name, real_template(name))
    spaced = '{"zone": "東京"}'  # Llama's template prints arguments in its own way
    output = CASES[name][0][0].replace(TIME[1], spaced) if name == "llama" else CASES[name][0][0]
    output = output.replace(kimi_call("fs.read:1", ""), kimi_call("functions.fs.read:1", "{}"))
    ids = tokenizer.encode(output, allow_special=True)
    transcript = start(tokenizer)
    transcript.extend(ids)
    transcript.close()
    reply = {"role": "assistant", "content": transcript.text, "reasoning": transcript.reasoning}
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "9"} for c in transcript.tool_calls
    ]
    history = [*ASK, reply | {"tool_calls": transcript.tool_calls}, *results]
    before = tokenizer.apply_chat_template(ASK, tools=TOOLS) + ids
    assert tokenizer.apply_chat_template(history, tools=TOOLS)[: len(before)] == before

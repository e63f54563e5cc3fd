"""Tool calls from random weights, which are no help, for the schemas of Moonshot's verifier."""

import json
import os

import jsonschema
import pytest

from kdtree_jax import LLM, SamplingParams
from tests.support import families, toy
from tests.support.requests import PLAIN

ASK = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def chat_llm(tmp_path_factory):
    folder = toy.write_like_kimi(tmp_path_factory.mktemp("calls"), toy.TARGET, toy.target_tensors())
    families.write_tokenizer(folder, "kimi")
    with LLM(folder, **PLAIN) as llm:
        yield llm


def test_every_forced_call_that_finishes_is_valid(chat_llm, kimi_files, monkeypatch):
    """KDTREE_ALL_SCHEMAS=1 runs them all, and `-s` shows how many finished."""
    lines = (kimi_files / "tool_declarations.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["name"].startswith("kvv/")]
    cases = cases if os.environ.get("KDTREE_ALL_SCHEMAS") else cases[::20]
    # The toy's context cannot hold a declaration, which it could not read anyway.
    tokenizer = chat_llm._config.blueprint.tokenizer
    prompt = tokenizer.apply_chat_template(ASK, thinking=False)
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *_, **__: prompt)
    finished = 0
    for seed, case in enumerate(cases):
        function = case["tools"][0]["function"] | {"strict": True}
        params = SamplingParams(max_tokens=None, temperature=1.0, seed=seed)
        reply = chat_llm.chat(ASK, params, tools=[function], tool_choice="required")
        assert reply.finish_reason in ("tool_calls", "length"), case["name"]
        finished += bool(reply.tool_calls)
        for call in reply.tool_calls:
            validator = jsonschema.Draft202012Validator(function["parameters"])
            assert validator.is_valid(json.loads(call.arguments)), (case["name"], call.arguments)
    print(f"{finished} of {len(cases)} finished a call")
    assert finished > len(cases) // 2


def test_a_stream_can_name_its_tool(chat_llm):
    tools = [{"name": "a"}, {"name": "b"}]
    choice = {"type": "function", "function": {"name": "b"}}
    params = SamplingParams(temperature=1.0, seed=0)
    pieces = list(chat_llm.stream_chat(ASK, params, False, tools=tools, tool_choice=choice))
    assert [call.name for piece in pieces for call in piece.tool_calls] == ["b"]
    assert not any(piece.text for piece in pieces)

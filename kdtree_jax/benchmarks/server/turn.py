"""The CPU time from the bytes of an agent's next turn to a request that the engine can take."""

import argparse
import inspect
import json
import statistics
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from kdtree_jax.benchmarks.server.stand_in import stand_in
from kdtree_jax.errors import require_int
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.model import ServedModel

_TOOLS = 30
_SHARES_OF_THE_CONTEXT = 0.26, 0.99  # 68k and 260k tokens of Kimi's
_RESULT_CHARACTERS = 2000
_PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "The file, from the root of the repository."},
        "offset": {"type": "integer", "minimum": 0, "description": "The first line."},
        "limit": {"type": "integer", "description": "The most lines."},
        "mode": {"enum": ["text", "outline", "blame"]},
        "patterns": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["path"],
}


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    repeats = require_int("--repeats", args.repeats, 1)
    with stand_in(args) as config:
        model = ServedModel.read(config, ["bench"])
        for share in _SHARES_OF_THE_CONTEXT:
            steps = _steps_in(model, int(share * model.inputs.max_model_len))
            # Each turn adds a step to the one before. The first has compiled the tools' grammar.
            bodies = [_body(max(steps - back, 0)) for back in range(repeats, -1, -1)]
            seconds, tokens = zip(*(_prepare(model, body) for body in bodies), strict=True)
            yield {
                "tools": _TOOLS,
                "tokens": tokens[-1],
                "body kB": len(bodies[-1]) // 1000,
                "CPU ms": round(1000 * statistics.median(seconds[1:])),
            }


def _prepare(model: ServedModel, body: bytes) -> tuple[float, int]:
    start = _cpu_seconds()
    reply = ChatBody.parse(body).prepare(model)
    return _cpu_seconds() - start, len(reply.choices[0].request.prompt_ids)


def _cpu_seconds() -> float:
    """With that of the processes that compile grammars."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in children)


def _steps_in(model: ServedModel, tokens: int) -> int:
    """The most whose prompt has at most so many tokens."""
    tokenizer = model.require_template()
    steps = 0
    for stride in 256, 64, 16, 4, 1:
        for more in count(steps + stride, stride):
            if len(tokenizer.apply_chat_template(_messages(more), tools=_tools())) > tokens:
                break
            steps = more
    return steps


def _body(steps: int) -> bytes:
    return json.dumps({"messages": _messages(steps), "tools": _tools(), "stream": True}).encode()


def _tools() -> list[dict[str, Any]]:
    function = {"description": "Reads a part of a file. " * 10, "parameters": _PARAMETERS}
    return [{"type": "function", "function": function | {"name": f"t{i}"}} for i in range(_TOOLS)]


def _messages(steps: int) -> list[dict[str, Any]]:
    """In each step the agent thinks, makes a call, and gets some of Python's own source."""
    source = Path(inspect.__file__).read_text()
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Find the fault, and fix it."}]
    for step in range(steps):
        start = step * 1009 % (len(source) - _RESULT_CHARACTERS)
        arguments = json.dumps({"path": "inspect.py", "offset": start})
        function = {"name": f"t{step % _TOOLS}", "arguments": arguments}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        thought = "That was not it, so I should read the next part. " * 3
        result = source[start : start + _RESULT_CHARACTERS]
        messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages

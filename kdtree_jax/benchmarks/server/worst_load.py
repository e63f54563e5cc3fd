"""Sends the costly requests. It runs as a script in a process of its own, on loopback only.

Its arguments are the server's port and process id, and then any kinds. It prints a row for each.
"""

import json
import random
import string
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import pairwise
from typing import Any

import psutil

_AT_ONCE = 8
_PATIENCE_SECONDS = 60
_MIB = 2**20
_TEXT, _CHAT, _MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
_TURN = {"role": "user", "content": "a"}
Request = tuple[str, dict[str, Any]]


def _noise(k: int, mebibytes: float, alphabet: str = string.ascii_letters + " 1.") -> str:
    """Text with many tokens for its length."""
    piece = "".join(random.Random(k).choices(alphabet, k=2**12))
    return piece * int(mebibytes * _MIB / len(piece))


def _text(**fields: Any) -> Request:
    return _TEXT, {"prompt": "a", "max_tokens": 8} | fields


def _chat(path: str = _CHAT, /, **fields: Any) -> Request:
    return path, {"messages": [_TURN], "max_tokens": 8} | fields


def _schema(schema: dict[str, Any], **fields: Any) -> Request:
    return _text(structured_outputs={"json": schema}, **fields)


def _object(prefix: str, keys: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"{prefix}_{i}": {} for i in range(keys)}}


def _tool(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _calls(count: int) -> list[dict[str, Any]]:
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": f"{i}", "type": "function", "function": function} for i in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "<"} for call in calls]
    return [_TURN, {"role": "assistant", "tool_calls": calls}, *results]


# Each takes a number, which makes the eight differ, so that no cache answers for them.
_KINDS: dict[str, Callable[[int], Request]] = {
    "wide schema": lambda k: _schema({"required": [f"p{k}_{i}" for i in range(35_000)]}),
    "key patterns": lambda k: _schema(
        {"type": "object", "patternProperties": {f"^k{k}_{i}_$": {} for i in range(2000)}}
    ),
    "2^40 branches": lambda k: _schema(
        {"allOf": [{"anyOf": [{"required": [f"{c}{k}_{i}"]} for c in "ab"]} for i in range(40)]}
    ),
    "300 patterns": lambda k: _schema(
        {"type": "string", "allOf": [{"pattern": f"a.{{{20 + k + i}}}b"} for i in range(300)]}
    ),
    "long enum": lambda k: _schema(
        {"enum": [f"{k}{i:x}" for i in range(45_000)]}, n=8, max_tokens=1
    ),
    "nested regex": lambda k: _text(regex=f"((a{{1,{900 + k}}}){{1,1000}}){{1,1000}}b"),
    "slow masks": lambda k: _text(regex=f"(?s:.*)[a-m](?s:.){{{200 + k}}}", max_tokens=50),
    "lookaheads": lambda k: _schema({"pattern": "((?=a)|(?=b))" * (40 + k)}),
    "256 objects": lambda k: _schema(
        {"type": "array", "items": {"anyOf": [_object(f"k{k}_{i}", 8) for i in range(256)]}}
    ),
    "1,024 tools": lambda k: _chat(
        tools=[_tool(f"t{k}_{i}", _object(f"a{i}", 4)) for i in range(1024)],
        tool_choice="required",
    ),
    "huge tool": lambda k: _chat(
        tools=[_tool(f"t{k}", {"properties": {"a": {"enum": [k] * 650_000}}})]
    ),
    "16 MiB prompt": lambda k: _chat(messages=[_TURN | {"content": _noise(k, 15.9)}]),
    "16 MiB word": lambda k: _text(prompt=_noise(k, 15.9, "abcdefghij")),
    "2 MiB prompt": lambda k: _chat(messages=[_TURN | {"content": _noise(k, 1.9)}]),
    "16 MiB tokenize": lambda k: ("/tokenize", {"prompt": _noise(k, 15.9)}),
    "2 MiB tokenize": lambda k: (
        "/tokenize",
        {"prompt": _noise(k, 1.9), "return_token_strs": True},
    ),
    "detokenize": lambda k: ("/detokenize", {"tokens": [k] * 999_000}),
    "controls": lambda k: _chat(messages=[_TURN | {"content": f"<think>{k}" * 250_000}]),
    "50,000 turns": lambda _: ("/tokenize", {"messages": [_TURN] * 50_000}),
    "15,000 turns": lambda _: ("/tokenize", {"messages": [_TURN] * 15_000}),  # just not heavy
    "33,000 calls": lambda _: ("/tokenize", {"messages": _calls(33_000)}),
    "empty lists": lambda _: _chat(chat_template_kwargs={"a": [[]] * 5_000_000}),
    "many values": lambda _: _chat(chat_template_kwargs={"a": [0] * 999_000}),
    "wrong items": lambda _: _chat(_MESSAGES, stop_sequences=[1] * 999_000),
    "unknown keys": lambda _: _chat(**{f"{i:x}": 0 for i in range(999_000)}),
    "long stops": lambda k: _text(stop=[f"{'a' * 4000}{k}{i}" for i in range(256)], n=4),
    "echoes": lambda k: _text(prompt=[k] * 2000, n=128, echo=True, logprobs=20, max_tokens=0),
    "many prompts": lambda k: _text(
        prompt=[[k]] * 2048, stop_token_ids=list(range(1024)), regex=f"{k}" + "a" * 50_000
    ),
}


def _post(port: int, path: str, body: bytes) -> HTTPConnection:
    link = HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)
    link.request("POST", path, body)
    return link


def _ask(port: int, path: str, body: bytes) -> tuple[int | str, float]:
    start = time.perf_counter()
    try:
        with closing(_post(port, path, body)) as link:
            reply = link.getresponse()
            while reply.read(_MIB):
                pass
            return reply.status, time.perf_counter() - start
    except OSError as error:
        return type(error).__name__, time.perf_counter() - start


def _follow_a_stream(port: int, arrivals: list[float], done: threading.Event) -> None:
    """It starts another if the context ends one."""
    _, body = _text(max_tokens=2**30, ignore_eos=True, stream=True, return_token_ids=True)
    while not done.is_set():
        with closing(_post(port, _TEXT, json.dumps(body).encode())) as link:
            for line in link.getresponse():
                if done.is_set():
                    return
                if b'"token_ids"' in line:
                    arrivals.append(time.perf_counter())


def _resident_bytes(server: psutil.Process) -> int:
    total = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += 0 if process == psutil.Process() else process.memory_info().rss
    return total


def _measure(port: int, server: psutil.Process, idle_bytes: int, kind: str) -> dict[str, Any]:
    requests = [
        (path, json.dumps(body, separators=(",", ":")).encode())
        for path, body in map(_KINDS[kind], range(_AT_ONCE))
    ]
    arrivals: list[float] = []
    done = threading.Event()
    with ThreadPoolExecutor(_AT_ONCE + 1) as threads:
        stream = threads.submit(_follow_a_stream, port, arrivals, done)
        while not (arrivals or stream.done()):
            time.sleep(0.01)
        asked = [threads.submit(_ask, port, *request) for request in requests]
        peak = _resident_bytes(server)
        while wait(asked, 0.05).not_done:
            peak = max(peak, _resident_bytes(server))
        arrivals.append(time.perf_counter())
        done.set()
    stream.result()
    statuses, seconds = zip(*(each.result() for each in asked), strict=True)
    return {
        "kind of request": kind,
        "body kB": len(requests[0][1]) // 1000,
        "count x status": " ".join(f"{n}x{status}" for status, n in Counter(statuses).items()),
        "slowest s": max(seconds),
        "longest pause s": max(after - before for before, after in pairwise(arrivals)),
        "MB above idle": (peak - idle_bytes) // 10**6,
    }


def _main(port: str, process_id: str, *kinds: str) -> None:
    if unknown := set(kinds) - set(_KINDS):
        sys.exit(f"there is no kind {min(unknown)!r}; the kinds are {list(_KINDS)}")
    server = psutil.Process(int(process_id))
    idle_bytes = _resident_bytes(server)
    for kind in kinds or _KINDS:
        print(json.dumps(_measure(int(port), server, idle_bytes, kind)), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])

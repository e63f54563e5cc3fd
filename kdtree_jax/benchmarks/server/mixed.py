"""Requests of every kind from many connections, a tenth of them dropped midway."""

import argparse
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from kdtree_jax.benchmarks.server.harness import serving
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.errors import require_int
from kdtree_jax.text import read_tokenizer
from kdtree_jax.text.files import TEMPLATE_FILE, TOKENIZER_FILES

_PARTS = 5
_SETTLE_SECONDS = 10  # for the server to notice the last dropped connections
_PLAIN_TEMPLATE = (
    "{% for m in messages %}# {{ m.role }}\n{{ m.content }}\n{% endfor %}# assistant\n"
)
_SHARED = "def total(rows):\n    return sum(row.price * row.count for row in rows)\n\n" * 4
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_COMPLETIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "n": 2},
    {"stop": ["\n", "("], "top_k": 40},
    {"echo": True, "logprobs": 2},
    {"frequency_penalty": 0.5, "logit_bias": {"5": 2}},
]
_CHATS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
]
_MISTAKES = {"temperature": -1}, {"max_tokenz": 5}, {"stream": "yes"}


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Each row is of a fifth of the requests, and of the server once those are over."""
    total = require_int("--num-requests", args.num_requests, _PARTS)
    connections = require_int("--connections", args.connections, 1)
    max_tokens = require_int("--max-tokens", args.max_tokens or 16, 1)
    config = _with_a_template(make_config(args))
    client = EngineClient(config)
    client.engine.warm_up()
    compiled = client.compile_seconds
    with serving(client) as (server, send):
        for part in range(_PARTS):
            indices = range(part * total // _PARTS, (part + 1) * total // _PARTS)
            seconds, results = send([_request(i, max_tokens) for i in indices], connections)
            deadline = time.monotonic() + _SETTLE_SECONDS
            while server.service.open and time.monotonic() < deadline:
                time.sleep(0.01)
            statuses = Counter(result["status"] for result in results)
            yield {
                "requests": indices.stop,
                "seconds": seconds,
                "answered": statuses[200],
                "refused": statuses[400],
                "dropped": statuses["dropped"],
                "unexpected": sum(r["status"] not in (r["expected"], "dropped") for r in results),
                "places held": server.service.places_taken,
                **client.engine.run_when_idle("count", _leaks),
                "compile s": client.compile_seconds - compiled,
                "MB": psutil.Process().memory_info().rss // 10**6,
            }
    client.close()


def _leaks(loop: EngineLoop) -> dict[str, int]:
    scheduler = loop.scheduler
    return {
        "slots lost": loop.runner.buckets.max_num_seqs - scheduler.free_slots,
        "pages lost": scheduler.pool.size - scheduler.pool.free,
    }


def _request(index: int, max_tokens: int) -> dict[str, Any]:
    rng = random.Random(index)
    text = _SHARED[: rng.randrange(len(_SHARED))] + f"def f{index}("
    turns = [{"role": "user", "content": text}]
    is_dropped = index % 10 == 9
    limit = 20 * max_tokens if is_dropped else rng.randint(1, max_tokens)
    completion = "completions", {"prompt": text, "max_tokens": limit, **rng.choice(_COMPLETIONS)}
    kinds: list[tuple[str, dict[str, Any]]] = [
        *[completion] * 2,
        ("chat/completions", {"messages": turns, "max_tokens": limit, **rng.choice(_CHATS)}),
        ("messages", {"messages": turns, "max_tokens": limit}),
        ("responses", {"input": text, "max_output_tokens": limit}),
    ]
    path, body = rng.choice(kinds)
    body["stream"] = rng.random() < 0.5
    request: dict[str, Any] = {"path": f"/v1/{path}", "body": body}
    if is_dropped:
        request["drop_after"] = rng.uniform(0, 2)
    elif rng.random() < 0.05:
        body.update(rng.choice(_MISTAKES))
        request["expected"] = 400
    return request


def _with_a_template(config: EngineConfig) -> EngineConfig:
    """The demo has none, and the chat endpoints should get their share."""
    if config.inputs.require_tokenizer().has_chat_template:
        return config
    with tempfile.TemporaryDirectory() as folder:
        for name in TOKENIZER_FILES:
            if (path := config.blueprint.target_source.folder / name).exists():
                shutil.copy(path, folder)
        Path(folder, TEMPLATE_FILE).write_text(_PLAIN_TEMPLATE)
        tokenizer = read_tokenizer(Path(folder))
    return replace(config, blueprint=replace(config.blueprint, tokenizer=tokenizer))

"""Servers that start from vLLM's recipes, behind a router. One run serves all these tests."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

from kdtree_jax.version import __version__
from tests.support import commands
from tests.support.replicas import KEY

ISOLATED = "unshare", "--map-root-user", "--net"


def _can_isolate():
    with suppress(FileNotFoundError):
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def seen(scripted_folder, tmp_path_factory):
    if not os.environ.get("CI") and not (find_spec("sglang_router") and _can_isolate()):
        pytest.skip("needs sglang-router, and the right to make a network namespace")
    scratch = tmp_path_factory.mktemp("replicas")
    command = *ISOLATED, sys.executable, "-m", "tests.support.replicas", scripted_folder, scratch
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=commands.ROOT, start_new_session=True, **pipes)
    try:
        result = commands.finish(process, None)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    logs = {path.stem: path.read_text() for path in scratch.glob("*.log")}
    assert result.returncode == 0, "\n".join([result.stderr, *logs.values()])
    return json.loads(result.stdout) | {"logs": logs}


def test_a_server_starts_from_vllms_recipe_and_says_what_it_runs(seen):
    log = seen["logs"]["0"]
    for line in (
        f"kdtree-jax {__version__}, jax ",
        "devices: 1 x cpu",
        "kernels: xla for ",
        "drafter: ngram; tree budget auto, among 0 and 7",
        "context: 2,048 tokens; 4 requests at once",
        "cache: 8,192 tokens",
        r"loading the weights took \d",
        r"compiling took \d",
        r"serving .* at http://0.0.0.0:8000",
        r"POST /v1/completions 200 prompt=41 ",
    ):
        assert re.search(line, log), (line, log)
    assert KEY not in log and "weather" not in log and "la-" not in log
    assert (seen["other name"], seen["status"]) == ([404, 200], 0)


def test_a_streamed_tool_loop_passes_the_router_and_its_second_turn_hits_the_cache(seen):
    first, second = seen["turns"]
    assert seen["names"] == [first["model"]] * 2
    [call] = first["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert second["choices"][0]["message"]["content"] == "It is fine in Oslo today."
    cached = [turn["usage"]["prompt_tokens_details"]["cached_tokens"] for turn in (first, second)]
    assert cached[0] == 0 and cached[1] > first["usage"]["prompt_tokens"] - 64 > 0


def test_killing_a_replica_loses_only_its_running_requests(seen):
    whole = "la-" * 30
    assert {tuple(each) for each in seen["running"]} == {(0, whole), (1, None)}
    assert set(seen["later"]) == {whole}

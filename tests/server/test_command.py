"""`python -m kdtree_jax.serve` and `bench server`."""

import json
import os
import re
import signal
import sys
from contextlib import ExitStack

import pytest

from kdtree_jax import bench, serve
from tests.support import commands
from tests.support.servers import Remote, read, wait_until

PATH = "/v1/completions"
SMALL = "--dtype", "float32", "--tree-budget", 0, "--max-num-seqs", 1
# The test needs one of the many programs that warming up would compile in each process.
WITHOUT_WARM_UP = """
from kdtree_jax import serve
from kdtree_jax.engine.engine import Engine
Engine.warm_up = lambda engine: None
serve.command.run(serve.main)
"""


def test_it_listens_on_loopback_by_default():
    args = serve.make_parser().parse_args([])
    assert (args.host, args.port, args.model) == ("127.0.0.1", 8000, "demo")


def test_it_exits_with_an_error_when_the_engine_has_died(
    scripted_folder, spare_client, monkeypatch, capsys
):
    spare_client.engine.inbox.shut(MemoryError("the device is gone"))
    monkeypatch.setattr(serve, "_load", lambda _: spare_client)
    monkeypatch.setattr(serve, "_log_to_stderr", lambda: None)
    monkeypatch.setattr(serve, "SWITCH_SECONDS", sys.getswitchinterval())
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="1"):
        serve.main(["--model", str(scripted_folder), "--port", "0", "--tensor-parallel-size", "1"])
    assert (
        capsys.readouterr().err == "error: the engine has died: MemoryError: the device is gone\n"
    )


def test_two_hosts_serve_and_drain_together_on_sigterm(scripted_folder):
    """The signal goes to the process that does not listen, which must keep computing."""
    flags = "-c", WITHOUT_WARM_UP, "--model", scripted_folder, "--port", 0, *SMALL
    job = "--coordinator-address", f"127.0.0.1:{commands.free_port()}", "--num-processes", 2
    env = {"KDTREE_API_KEY": "open-sesame", "JAX_PLATFORMS": "cpu"}
    with ExitStack() as stack:
        processes = [commands.start(*flags, *job, "--process-id", i, env=env) for i in range(2)]
        for process in processes:
            stack.callback(process.kill)
        lines = []
        for line in processes[0].stderr:
            lines.append(line)
            if ready := re.search(r"serving .* at http://127.0.0.1:(\d+)", line):
                break
        else:
            pytest.fail("".join(lines))
        remote = Remote(int(ready[1]), "open-sesame")
        assert remote.ask("/v1/models?key=open-sesame", headers={})[0] == 401
        assert remote.ok(PATH, {"prompt": "It is "})["choices"][0]["text"] == "fine in Oslo today."

        endless = remote.start(PATH, {"prompt": "la-", "max_tokens": 2000, "n": 100})
        wait_until(lambda: remote.load()[0] == 1)
        stream = remote.start(PATH, {"prompt": "la-", "max_tokens": 20, "stream": True})
        response = stream.getresponse()
        processes[1].send_signal(signal.SIGTERM)
        wait_until(lambda: remote.ask("/health")[0] == 503)
        processes[0].send_signal(signal.SIGTERM)  # as a scheduler would, to all of them
        assert remote.ask(PATH, {"prompt": "a"})[0] == 503
        endless.close()
        assert "".join(c["choices"][0]["text"] for c in read(response)[1][:-1]) == "la-" * 20
        for result in map(commands.finish, processes):
            assert result.returncode == 0, result.stderr
            assert "sesame" not in result.stderr and "Traceback" not in result.stderr


def test_the_benchmark_runs_both_cases(scripted_folder, llm, monkeypatch, capsys):
    """Its engines are the shared one, so nothing compiles."""
    monkeypatch.setattr(llm._client, "close", lambda: None)
    for case in "streams", "mixed":
        monkeypatch.setattr(
            f"kdtree_jax.benchmarks.server.{case}.EngineClient", lambda _: llm._client
        )
    model = "--model", scripted_folder, "--tensor-parallel-size", 1, "--max-num-seqs", 2
    sizes = "--streams", 2, "--repeats", 1, "--num-requests", 50, "--connections", 4
    flags = *model, *sizes, "--max-tokens", 8, "--cases", "streams", "mixed"
    bench.main(["server", "--json", *map(str, flags)])
    ours, http, *parts = json.loads(capsys.readouterr().out)["rows"]
    assert http["% of LLM"] == pytest.approx(100 * http["tokens/s"] / ours["tokens/s"], rel=0.05)
    assert sum(part[key] for part in parts for key in ("answered", "refused", "dropped")) == 50
    faults = "unexpected", "places held", "slots lost", "pages lost"
    assert [part[key] for part in parts for key in faults] == [0] * 20

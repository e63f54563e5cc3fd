"""`python -m kdtree_jax.serve` and `bench server`."""

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, nullcontext

import pytest

from kdtree_jax import bench, serve
from kdtree_jax.errors import UserError
from kdtree_jax.server import request_log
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


@pytest.fixture
def run_serve(scripted_folder, monkeypatch):
    """Runs the command in this process, with `load` in the place of its own."""
    monkeypatch.setattr(serve, "_log_to_stderr", lambda: None)
    monkeypatch.setattr(serve, "SWITCH_SECONDS", sys.getswitchinterval())
    monkeypatch.setattr(os, "_exit", sys.exit)

    def run(load, *flags, port=0):
        monkeypatch.setattr(serve, "_load", load)
        model = "--model", scripted_folder, "--tensor-parallel-size", 1
        return serve.main(list(map(str, [*model, "--port", port, *flags])))

    return run


def test_the_port_is_held_while_the_model_loads(run_serve):
    port = commands.free_port()

    def load(_):
        assert Remote(port).ask("/health") == (503, {"status": "starting"})
        assert Remote(port).ask(PATH, {"prompt": "a"})[1]["error"]["code"] == "starting"
        run_serve(None, port=port)

    with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1:{port}: .*in use"):
        run_serve(load, port=port)


@pytest.mark.parametrize(
    ("variable", "flags", "keys"),
    [
        ("a b\n", [], ("a", "b")),
        ("a", ["--api-key", "b", "c", "--api-key", "d"], ("b", "c", "d")),
        (" ", [], None),
        ("a", ["--api-key", "b", ""], None),
    ],
)
def test_there_may_be_several_keys_but_no_empty_one(variable, flags, keys, monkeypatch):
    monkeypatch.setenv("KDTREE_API_KEY", variable)
    monkeypatch.setattr(serve, "_serve", lambda _, options: options.api_keys)
    with nullcontext() if keys else pytest.raises(UserError, match="API key"):
        assert serve.main(flags) == keys


@pytest.mark.parametrize(
    ("variable", "flags", "key"),
    [(None, [], None), ("a", [], "a"), ("a", ["--admin-key", "b"], "b"), ("", [], "")],
)
def test_the_admin_key_comes_from_its_flag_or_its_variable(variable, flags, key, monkeypatch):
    monkeypatch.delenv("KDTREE_ADMIN_KEY", raising=False)
    if variable is not None:
        monkeypatch.setenv("KDTREE_ADMIN_KEY", variable)
    monkeypatch.setattr(serve, "_serve", lambda _, options: options.admin_key)
    with pytest.raises(UserError, match="admin key") if key == "" else nullcontext():
        assert serve.main(flags) == key


def test_it_exits_with_an_error_when_the_engine_has_died(run_serve, spare_client, capsys):
    spare_client.engine.inbox.shut(MemoryError("the device is gone"))
    with pytest.raises(SystemExit, match="1"):
        run_serve(lambda _: spare_client)
    assert (
        capsys.readouterr().err == "error: the engine has died: MemoryError: the device is gone\n"
    )


def test_two_hosts_serve_and_drain_together_on_sigterm(scripted_folder):
    """The signal goes to the process that does not listen, which must keep computing."""
    flags = "-c", WITHOUT_WARM_UP, "--model", scripted_folder, "--port", 0, *SMALL
    job = "--coordinator-address", f"127.0.0.1:{commands.free_port()}", "--num-processes", 2
    env = {"KDTREE_API_KEY": "open-sesame", "KDTREE_ADMIN_KEY": "sesame", "JAX_PLATFORMS": "cpu"}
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
        admin = Remote(remote.port, "sesame")
        admin.ok("/pause?mode=keep", b"")
        update = admin.ok("/update_weights_from_disk", {"model_path": str(scripted_folder)})
        assert update["weight_version"] == "1" and update["num_paused_requests"] > 0
        admin.ok("/reset_prefix_cache", b"")
        admin.ok("/resume", b"")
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


def test_the_benchmark_runs_streams_and_mixed_traffic(scripted_folder, llm, monkeypatch, capsys):
    """Its engines are the shared one, so nothing compiles."""
    monkeypatch.setattr(llm._client, "close", lambda: None)
    monkeypatch.setattr(llm._client.engine, "warm_up", lambda: None)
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


def test_the_benchmark_turns_logging_and_metrics_on_and_off(
    scripted_folder, llm, monkeypatch, capsys
):
    def is_on(level, ask=request_log._log.isEnabledFor):
        """As on a busy machine, an unlogged run's requests end long after their replies."""
        if not ask(level):
            time.sleep(0.05)
        return ask(level)

    monkeypatch.setattr(request_log._log, "isEnabledFor", is_on)
    monkeypatch.setattr(llm._client, "close", lambda: None)
    monkeypatch.setattr("kdtree_jax.benchmarks.server.streams.EngineClient", lambda _: llm._client)
    model = "--model", scripted_folder, "--tensor-parallel-size", 1
    flags = *model, "--streams", 2, "--repeats", 1, "--max-tokens", 8, "--cases", "observing"
    bench.main(["server", "--json", *map(str, flags)])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["log lines"], row["tokens counted"]) for row in rows] == [(0, 0), (4, 32)]


def test_the_benchmark_measures_what_requests_cost(scripted_folder, llm, monkeypatch, capsys):
    monkeypatch.setattr(llm._client, "close", lambda: None)
    monkeypatch.setattr(llm._client.engine, "warm_up", lambda: None)
    monkeypatch.setattr("kdtree_jax.benchmarks.server.worst.EngineClient", lambda _: llm._client)
    model = "--model", scripted_folder, "--tensor-parallel-size", 1, "--max-model-len", 100_000
    flags = *model, "--repeats", 1, "--cases", "turn", "worst", "--kinds", "echoes"
    bench.main(["server", "--json", *map(str, flags)])
    short, long, worst = json.loads(capsys.readouterr().out)["rows"]
    assert 20_000 < short["tokens"] <= 26_000 and 93_000 < long["tokens"] <= 99_000
    assert worst["count x status"] == "8x400"

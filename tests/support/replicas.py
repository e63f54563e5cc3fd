"""Two `serve` commands behind the real sglang-router. It prints what it saw, as JSON.

Run it in a new network namespace, where it has only loopback and every port is free.
"""

import fcntl
import http.client
import json
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support import commands
from tests.support.servers import CITY, Remote, wait_until

# After `vllm serve`: in vLLM's recipe for Kimi K2.6, and in Moonshot's guide to deploying it.
RECIPE = """{model} --host 0.0.0.0 --port 8000 --trust-remote-code --tensor-parallel-size {devices}
    --tool-call-parser kimi_k2 --enable-auto-tool-choice --reasoning-parser kimi_k2
    --mm-encoder-tp-mode data"""
MOONSHOT = """{model} -tp {devices} --mm-encoder-tp-mode data --trust-remote-code
    --tool-call-parser kimi_k2 --reasoning-parser kimi_k2"""
KEY = "open-sesame"
# The command, except that it compiles only what it needs, and waits while a file exists.
SERVE = """
import os, time
from kdtree_jax import serve
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.loop import EngineLoop
def step(loop, step=EngineLoop.step):
    while os.path.exists(os.environ["HOLD"]) and any(s.rounds for s in loop.scheduler.running):
        time.sleep(0.01)
    step(loop)
Engine.warm_up, EngineLoop.step = lambda engine: None, step
serve.command.run(serve.main)
"""
ROUTER = f"""-m sglang_router.launch_router --host 127.0.0.1 --port 30000 --policy cache_aware
    --worker-urls http://127.0.0.1:8000 http://127.0.0.1:8001 --api-key {KEY}
    --cb-failure-threshold 3 --worker-startup-check-interval 1 --prometheus-host 127.0.0.1"""


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is no new namespace"
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def answers(remote, path):
    with suppress(OSError):
        return remote.ask(path)[0] == 200


def tool_loop(router, model):
    client = router.openai()
    client._strict_response_validation = False
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
    messages = [{"role": "user", "content": "How is the weather? " * 10}]
    turns = []
    for _ in range(2):
        with client.chat.completions.stream(
            model=model,
            messages=messages,
            tools=tools,
            temperature=0,
            stream_options={"include_usage": True},
        ) as stream:
            turns.append(stream.get_final_completion().to_dict())
        messages.append(message := turns[-1]["choices"][0]["message"])
        for call in message.get("tool_calls") or ():
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "sunny"})
    return turns


def song(router, model, name, **fields):
    """Prompts that start differently go to whichever replica has the least."""
    body = {"model": model, "prompt": f"{name * 40}la-", "max_tokens": 30, "temperature": 0}
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    return router.start("/v1/completions", body | fields, headers=headers)


def text_of(response):
    """None if the stream is cut."""
    with suppress(http.client.IncompleteRead, OSError):
        lines = [line[6:] for line in response.read().decode().split("\n") if line[:5] == "data:"]
        if lines[-1:] == ["[DONE]"]:
            return "".join(json.loads(line)["choices"][0]["text"] for line in lines[:-1])


def kill_a_replica(router, model, replicas, victim, hold):
    def loads():
        return [replica.ok("/load")["server_load"] for replica in replicas]

    hold.touch()
    streams = []
    for name in "abcdefghijklmnop":
        before = loads()
        response = song(router, model, name, stream=True).getresponse()
        streams.append((int(loads()[1] > before[1]), response))
        if min(loads()) >= 2:
            break
    victim.kill()
    victim.wait()
    hold.unlink()
    return {
        "running": [(replica, text_of(response)) for replica, response in streams],
        # The same prompts, so the router first tries the replica that had them.
        "later": [
            text_of(song(router, model, name, stream=True).getresponse())
            for name in "abcdefghijklmnop"[: len(streams)]
        ],
    }


def main(model, scratch):
    bring_loopback_up()
    env = {"VLLM_API_KEY": KEY, "HOLD": str(scratch / "hold"), "JAX_PLATFORMS": "cpu"}
    router, *replicas = (Remote(port, KEY) for port in (30000, 8000, 8001))
    with ExitStack() as stack:

        def start(name, *arguments):
            log = stack.enter_context((scratch / f"{name}.log").open("w"))
            process = commands.start(
                *arguments, devices=2, env=env, stdout=log, stderr=subprocess.STDOUT
            )
            stack.callback(process.kill)
            return process

        lines = RECIPE, f"{MOONSHOT} --port 8001 --any-model-name"
        processes = [
            start(index, "-c", SERVE, *line.format(model=model, devices=1).split())
            for index, line in enumerate(lines)
        ]
        wait_until(lambda: all(answers(each, "/health") for each in replicas))
        other_name = {"model": "gpt-4o", "prompt": "It is "}
        seen = {"other name": [each.ask("/tokenize", other_name)[0] for each in replicas]}
        start("router", *ROUTER.split())
        wait_until(lambda: answers(router, "/workers") and router.ok("/workers")["total"] == 2)
        wait_until(lambda: answers(router, "/readiness"))
        seen["names"] = [worker["model_id"] for worker in router.ok("/workers")["workers"]]
        seen["turns"] = tool_loop(router, model)
        seen |= kill_a_replica(router, model, replicas, processes[1], scratch / "hold")
        processes[0].terminate()
        seen["status"] = processes[0].wait(60)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

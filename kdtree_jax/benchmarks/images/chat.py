"""An agent's next turn in a cached chat, over HTTP, from its first byte to its first token.

One chat has screenshots. The other has as many tokens of text in their places.
"""

import base64
import inspect
import io
import json
import math
import statistics
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kdtree_jax.benchmarks.images.rig import Results, Rig
from kdtree_jax.benchmarks.server import harness
from kdtree_jax.client.client import EngineClient

_NOISY_SHARE = 0.05  # of a screenshot's rows. At 1920 x 1080 that makes a file of 320 kB


def next_turn(rig: Rig) -> Results:
    args = rig.args
    tokenizer = rig.config.inputs.require_tokenizer()
    source = tokenizer.encode(Path(inspect.__file__).read_text())

    def text(tokens: int, seed: int) -> dict[str, Any]:
        start = seed * 1009 % (len(source) - tokens)
        return {"type": "text", "text": tokenizer.decode(source[start : start + tokens])}

    image_tokens = math.prod(rig.sizing.grid(*args.screen))
    chats: dict[str, list[Any]] = {"with": [], "without": []}
    for seed in range(args.screenshots):
        _add_turn(chats["with"], _screenshot(args.screen, seed))
        _add_turn(chats["without"], text(image_tokens, seed))
    times: dict[str, list[float]] = {name: [] for name in chats}
    client = EngineClient(rig.config, weights=rig.weights)
    with closing(client), harness.running(client) as (_, port), harness.as_the_command_does():
        for name, chat in chats.items():
            compiled = client.compile_seconds
            seconds, usage = _ask(port, chat)
            seconds -= client.compile_seconds - compiled
            yield f"s for a new chat of {usage['prompt_tokens']:,} tokens, {name} images", seconds
        for seed in range(rig.repeats):
            for name, chat in chats.items():
                _add_turn(chat, text(args.turn_tokens, seed))
                seconds, usage = _ask(port, chat)
                times[name].append(1000 * seconds)
                if seed == rig.repeats - 1:
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
                    what = f"{usage['prompt_tokens'] - cached:,} tokens after {cached:,} cached"
                    yield f"ms for {what}, {name} images", statistics.median(times[name])
    with_images, without = map(statistics.median, times.values())
    size = len(json.dumps(chats["with"])) / 1e6
    yield "ms longer with images, whatever the number of layers", with_images - without
    yield f"% longer with images, whose body has {size:.1f} MB", 100 * (with_images / without - 1)


def _add_turn(chat: list[Any], part: dict[str, Any]) -> None:
    chat += [{"role": "assistant", "content": "Go on."}] if chat else []
    chat.append({"role": "user", "content": [part]})


def _screenshot(size: list[int], seed: int) -> dict[str, Any]:
    width, height = size
    pixels = np.full((height, width, 3), 240, np.uint8)
    noisy = pixels[: math.ceil(_NOISY_SHARE * height)]
    noisy[...] = np.random.default_rng(seed).integers(0, 256, noisy.shape, np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _ask(port: int, chat: list[Any]) -> tuple[float, dict[str, Any]]:
    """The seconds, and the reply's usage."""
    body = json.dumps({"messages": chat, "max_tokens": 1, "temperature": 0}).encode()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body)
        reply = json.load(connection.getresponse())
        seconds = time.perf_counter() - start
    if "usage" not in reply:
        raise RuntimeError(f"the server answered {reply}")
    return seconds, reply["usage"]

"""What the sampler adds to a round on one device's slice of the vocabulary, without collectives."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import sampler_of
from kdtree_jax.errors import require_int
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.sampler import sample_tokens
from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS

_NODES = 1, 8, 32, 256
_CALLS = 100
_SETTINGS = {
    "temperature": SamplingParams(temperature=1),
    "and top-p": SamplingParams(temperature=1, top_p=0.95),
    "and top-k": SamplingParams(temperature=1, top_p=0.95, top_k=50),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vocab-shard", type=int, default=20480, help="default: Kimi's, 1 of 8")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Times are of whole calls, dispatch included, and the argmax they replace is not taken off."""
    rng = np.random.default_rng(0)
    width = require_int("--vocab-shard", args.vocab_shard, 1)
    options = GPU_COMPILER_OPTIONS if jax.default_backend() == "gpu" else None
    step = jax.jit(partial(sample_tokens, runtime=Runtime()), compiler_options=options)
    samplers = [jax.tree.map(lambda x: x[None], sampler_of(each)) for each in _SETTINGS.values()]
    inputs = [
        jax.device_put((3 * rng.standard_normal((1, n, width), np.float32), np.arange(n)[None]))
        for n in _NODES
    ]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda each: step.lower(*each, samplers[0]).compile(), inputs))
    for nodes, arguments, program in zip(_NODES, inputs, programs, strict=True):
        row: dict[str, Any] = {"nodes": nodes}
        for name, sampler in zip(_SETTINGS, samplers, strict=True):
            jax.block_until_ready(program(*arguments, sampler))
            start = time.perf_counter()
            jax.block_until_ready([program(*arguments, sampler) for _ in range(_CALLS)][-1])
            row[f"{name} us"] = 1e6 * (time.perf_counter() - start) / _CALLS
        yield row

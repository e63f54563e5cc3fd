"""What an FP8 cache does to outputs: the loss on held-out Python source, and how often a tie in its
rounding makes another budget, batch or device count choose another token."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from kdtree_jax.benchmarks.decode import held_out_prompts
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import require_int
from kdtree_jax.training.corpus import DEFAULT_SOURCES, Corpus

_BATCH = 8
_PLAIN = {"tree_budget": 0, "max_num_seqs": _BATCH, "tensor_parallel_size": 1}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", nargs="+", choices=("loss", "ties"), default=("loss", "ties"))
    add("--data", nargs="+", default=DEFAULT_SOURCES, help="as for training")
    add("--num-prompts", type=int, default=48, help="and as many contexts of text for the loss")
    add("--max-tokens", type=int, default=128)
    parser.set_defaults(dtype="float32", max_model_len=512, max_cache_tokens=_BATCH * 512)


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    count = require_int("--num-prompts", args.num_prompts, 1)
    if "loss" in args.cases:
        yield from _losses(args, count)
    if "ties" in args.cases:
        yield from _ties(args, count)


def _losses(args: argparse.Namespace, count: int) -> Iterator[dict[str, Any]]:
    config = make_config(args)
    encode = config.inputs.require_tokenizer().encode
    stream = [token for text in Corpus.read(args.data).held_out for token in encode(text)]
    length = config.plan.max_model_len - 1
    starts = range(0, len(stream), max(len(stream) // count, length))[:count]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    requests = [config.inputs.request(stream[at : at + length], params) for at in starts]
    exact = None
    for dtype in "auto", "fp8":
        scored = _complete(args, requests, **_PLAIN, kv_cache_dtype=dtype)
        losses = -np.concatenate([np.array(c.prompt_logprobs or [], float)[1:] for c in scored])
        exact = losses if exact is None else exact
        yield {
            "cache": dtype,
            "tokens": len(losses),
            "millinats a token": 1e3 * float(losses.mean()),
            "standard error of the change": 1e3
            * float((losses - exact).std())
            / math.sqrt(len(losses)),
        }


def _ties(args: argparse.Namespace, count: int) -> Iterator[dict[str, Any]]:
    """Each way against plain decoding of a batch on one device, all with an FP8 cache."""
    config = make_config(args)
    encode = config.inputs.require_tokenizer().encode
    tokens = require_int("--max-tokens", args.max_tokens, 1)
    room = max(config.plan.max_model_len - tokens, 1)
    # Sampling keeps a small model out of loops, in which no choice is close.
    requests = [
        config.inputs.request(
            encode(prompt)[-room:],
            SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=1, seed=seed),
        )
        for seed, prompt in enumerate(held_out_prompts(args.data, count))
    ]
    ways: dict[str, dict[str, Any]] = {
        "budget 7": {"tree_budget": 7},
        "batch 1": {"max_num_seqs": 1},
    }
    if jax.device_count() > 1:
        ways["2 devices"] = {"tensor_parallel_size": 2}
    plain = _complete(args, requests, **_PLAIN, kv_cache_dtype="fp8")
    for way, changes in ways.items():
        others = _complete(args, requests, **_PLAIN | changes, kv_cache_dtype="fp8")
        pairs = zip(plain, others, strict=True)
        agreeing = [_common_length(one.token_ids, other.token_ids) for one, other in pairs]
        flips = sum(length < tokens for length in agreeing)
        yield {"way": way, "choices compared": sum(agreeing) + flips, "that differ": flips}


def _complete(
    args: argparse.Namespace, requests: list[Request], **changes: Any
) -> list[Completion]:
    with closing(EngineClient(make_config(argparse.Namespace(**vars(args) | changes)))) as client:
        return list(client.complete(requests))


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """After one different choice, the others have different contexts."""
    return int(np.cumprod(np.equal(first, second)).sum())

"""Plain decoding, the chain and the tree, one request at a time on held-out Python source."""

import argparse
import random
import re
from collections.abc import Sequence
from typing import Any

from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.training.corpus import DEFAULT_SOURCES, Corpus

_CONTEXT_CHARACTERS = 600
_SIGNATURE = re.compile(r"^ *def \w+\(.*\).*:\n", re.MULTILINE)
TREE_BUDGET = 15  # unless --tree-budget names one; `throughput` measures auto
_NGRAM = 8
LOOPING = 0.1  # an output with more repeated 8-grams than this share


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", nargs="+", default=DEFAULT_SOURCES, help="as for training")
    parser.add_argument("--num-prompts", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=128)


def held_out_prompts(sources: Sequence[str], count: int) -> list[str]:
    """Each ends with a function's signature. The files take turns, so that none dominates."""
    rng = random.Random(0)
    turns = []
    for text in Corpus.read(sources).held_out:
        ends = [match.end() for match in _SIGNATURE.finditer(text)]
        for turn, end in enumerate(rng.sample(ends, len(ends))):
            start = text.rfind("\n", 0, max(end - _CONTEXT_CHARACTERS, 0)) + 1
            turns.append((turn, rng.random(), text[start:end]))
    if len(turns) < count:
        raise UserError(f"the held-out files give only {len(turns)} prompts, not {count}")
    return [prompt for *_, prompt in sorted(turns)[:count]]


def repeated_share(outputs: Sequence[Sequence[int]]) -> float:
    """The share of 8-grams that already occurred in the same output."""
    grams = [[tuple(ids[i : i + _NGRAM]) for i in range(len(ids) - _NGRAM + 1)] for ids in outputs]
    return sum(len(each) - len(set(each)) for each in grams) / max(sum(map(len, grams)), 1)


def run(args: argparse.Namespace) -> list[dict[str, Any]]:
    prompts = held_out_prompts(args.data, require_int("--num-prompts", args.num_prompts, 1))
    params = SamplingParams(
        max_tokens=require_int("--max-tokens", args.max_tokens, 2), ignore_eos=True
    )
    config = make_config(args)
    encode = config.inputs.require_tokenizer().encode
    room = config.plan.max_model_len - params.max_tokens
    requests = [
        config.inputs.request(encode(prompt)[-max(room, 1) :], params) for prompt in prompts
    ]
    if (drafter := config.blueprint.drafter) is None:
        raise UserError("the comparison needs a --draft-model and a --tree-budget above 0")
    modes = {
        "plain": {"tree_budget": 0},
        "chain": {"tree_budget": drafter.depth, "draft_topk": 1},
        "tree": {"tree_budget": TREE_BUDGET} if args.tree_budget == "auto" else {},
    }
    table = []
    plain = None
    for mode, changes in modes.items():
        config = make_config(argparse.Namespace(**vars(args) | changes | {"max_num_seqs": 1}))
        client = EngineClient(config)
        [warm_up] = client.complete(requests[:1])
        completions = list(client.complete(requests))
        outputs = [completion.token_ids for completion in completions]
        plain = plain or outputs
        seconds = sum((len(c.token_ids) - 1) / (c.stats.generation_tps or 1) for c in completions)
        calm = [c for c in completions if repeated_share([c.token_ids]) <= LOOPING]
        table.append(
            {
                "mode": mode,
                "budget": config.shape.budget,
                "tokens/s": sum(len(ids) - 1 for ids in outputs) / seconds,
                "acceptance": acceptance(completions),
                "repeated 8-grams": repeated_share(outputs),
                "outputs without loops": len(calm),
                "their acceptance": acceptance(calm),
                "equal to plain": sum(a == b for a, b in zip(outputs, plain, strict=True)),
                "compile s": warm_up.stats.compile_seconds,
                "kernels": "+".join(sorted(set(warm_up.stats.kernel_backend.values()))),
            }
        )
        client.close()  # its cache may fill the device
    return table


def acceptance(completions: Sequence[Completion]) -> float | None:
    rounds = sum(completion.stats.rounds for completion in completions)
    return sum(len(c.token_ids) - 1 for c in completions) / rounds if rounds else None

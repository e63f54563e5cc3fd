"""How many distinct experts a layer reads for one request's tree, against uniform routing."""

import argparse
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from kdtree_jax.benchmarks.common.stand_ins import expected_experts, moe_blocks, with_stand_ins
from kdtree_jax.benchmarks.decode import held_out_prompts
from kdtree_jax.cli.model_flags import make_config
from kdtree_jax.decode.loop import decode_round, prefill
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.layers.moe import Router
from kdtree_jax.training.corpus import DEFAULT_SOURCES

_PROMPT_TOKENS = 128
_OUTPUT_TOKENS = 128


class _RecordingRouter(Router):
    choices: ClassVar[list[np.ndarray]] = []

    def choose(
        self, logits: Float32[Array, "T experts"], live: Bool[Array, "T"]
    ) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
        expert_ids, weights = super().choose(logits, live)
        jax.debug.callback(lambda ids: self.choices.append(np.array(ids)), expert_ids)
        return expert_ids, weights


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", default=DEFAULT_SOURCES, help="as for training")
    add("--budgets", type=int, nargs="+", default=[3, 7, 15])
    add("--num-prompts", type=int, default=32)
    add("--rounds", type=int, default=8, help="after each prompt")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    blueprint = make_config(args).blueprint
    rounds = require_int("--rounds", args.rounds, 1)
    if blueprint.tokenizer is None or not (blocks := moe_blocks(blueprint.target)):
        raise UserError("this benchmark needs a mixture of experts with a tokenizer")
    texts = held_out_prompts(args.data, require_int("--num-prompts", args.num_prompts, 1))
    prompts = [blueprint.tokenizer.encode(text)[-_PROMPT_TOKENS:] for text in texts]
    ids = np.array([prompt + [0] * (_PROMPT_TOKENS - len(prompt)) for prompt in prompts])
    weights = blueprint.load()
    lengths = np.array(list(map(len, prompts)))
    params = SamplingParams(ignore_eos=True)
    longest = _PROMPT_TOKENS + _OUTPUT_TOKENS
    start = prefill(weights, ids, lengths, params, max_model_len=longest)
    recording = with_stand_ins(weights, {Router: _RecordingRouter})
    config = blocks[0].gate.config

    for budget in args.budgets:
        state = start
        _RecordingRouter.choices.clear()
        for _ in range(rounds):
            state = decode_round(recording, state, budget=budget)[0]
        jax.effects_barrier()
        trees = np.concatenate([x.reshape(len(prompts), -1) for x in _RecordingRouter.choices])
        if not (full := [len(np.unique(tree)) for tree in trees if (tree >= 0).all()]):
            raise UserError(f"the drafter filled no tree of budget {budget}")
        measured = float(np.mean(full))
        uniform = expected_experts(config, budget + 1)
        yield {
            "budget": budget,
            "experts": measured,
            "uniform": uniform,
            "ratio": measured / uniform,
        }

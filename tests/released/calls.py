"""Programs as a user wrote them against a release. They use only what is public."""

import numpy as np

from kdtree_jax import LLM, SamplingParams, generate_tokens, load

SIZES = {"dtype": "float32", "tensor_parallel_size": 1}
ENGINE = SIZES | {"tree_budget": 7, "max_model_len": 128, "max_num_seqs": 4}
SETTINGS = [
    {},
    {"temperature": 1.0, "seed": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "seed": 2**64 - 1},
    {"temperature": 1.3, "min_p": 0.05, "seed": 7},
]
PARAMS = [SamplingParams(max_tokens=16, logprobs=True, **settings) for settings in SETTINGS]
PROMPTS = [[1, 2, 3], [200, 17, 5], [9, 9, 9], [0, 64, 255]]


def through_llm(folder):
    completions = LLM(folder / "target", folder / "drafter", **ENGINE).generate(PROMPTS, PARAMS)
    return [c.token_ids for c in completions], [c.logprobs for c in completions]


def through_the_pure_loop(folder):
    weights = load(folder / "target", folder / "drafter", **SIZES)
    prompts = np.int32(PROMPTS), np.int32([3] * len(PROMPTS))
    ids, lengths, _ = generate_tokens(weights, *prompts, PARAMS, max_tokens=16, budget=7)
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]


def batch_command(folder, output):
    """The arguments of `python` that answer the folder's prompts file."""
    options = ENGINE | {
        "model": folder / "target",
        "draft_model": folder / "drafter",
        "prompts_file": folder / "prompts.jsonl",
        "output": output,
        "max_tokens": 6,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["-m", "kdtree_jax.generate", *flags]

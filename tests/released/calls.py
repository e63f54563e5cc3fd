"""Programs as a user wrote them against a release. They use only what is public."""

from pathlib import Path

import numpy as np

from kdtree_jax import LLM, SamplingParams, generate_tokens, load

# The first release converted this. A later one records only a drafter, which is far smaller.
TARGET = Path(__file__).parent / "0.1.0" / "target"
SIZES = {"dtype": "float32", "tensor_parallel_size": 1}
ENGINE = SIZES | {"tree_budget": 7, "max_model_len": 128, "max_num_seqs": 4}
# Add to the end: each release recorded those that it had.
SETTINGS = [
    {},
    {"temperature": 1.0, "seed": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "seed": 2**64 - 1},
    {"temperature": 1.3, "min_p": 0.05, "seed": 7},
    {"temperature": 1.0, "seed": 1, "presence_penalty": 0.5, "frequency_penalty": 1.0},
    {"temperature": 0.8, "seed": 2, "repetition_penalty": 1.5, "logit_bias": {7: 4.0}},
]
PARAMS = [SamplingParams(max_tokens=16, logprobs=True, **settings) for settings in SETTINGS]
PROMPTS = [[1, 2, 3], [200, 17, 5], [9, 9, 9], [0, 64, 255], [4, 4, 8], [7, 7, 1]]


def through_llm(folder):
    completions = LLM(TARGET, folder / "drafter", **ENGINE).generate(PROMPTS, PARAMS)
    return [c.token_ids for c in completions], [c.logprobs for c in completions]


def through_the_pure_loop(folder):
    weights = load(TARGET, folder / "drafter", **SIZES)
    prompts = np.int32(PROMPTS), np.int32([3] * len(PROMPTS))
    ids, lengths, _ = generate_tokens(weights, *prompts, PARAMS, max_tokens=16, budget=7)
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]


def batch_flags(folder, output):
    """With these, `generate` answers the folder's prompts file."""
    options = ENGINE | {
        "model": TARGET,
        "draft_model": folder / "drafter",
        "prompts_file": folder / "prompts.jsonl",
        "output": output,
        "max_tokens": 6,
    }
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

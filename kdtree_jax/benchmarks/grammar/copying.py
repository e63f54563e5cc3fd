"""Acceptance with and without a schema, as a chat model copies records into JSON."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from kdtree_jax.benchmarks.grammar.records import RECORDS, record_schema
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.llm import LLM

_TASK = "Copy this record into JSON, and write nothing else.\n\n"
_EXAMPLE = {
    "name": "Mira Okafor",
    "city": "Lagos",
    "age": 34,
    "job": "marine biologist",
    "hobby": "restoring old radios",
}


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The first record is a worked example, without which a small model writes no JSON at all."""
    example = [
        {"role": "user", "content": _TASK + RECORDS[0]},
        {"role": "assistant", "content": json.dumps(_EXAMPLE)},
    ]
    chats = [[*example, {"role": "user", "content": _TASK + record}] for record in RECORDS[1:]]
    options = {"tree_budget": args.tree_budget, "max_model_len": args.max_model_len}
    with LLM(args.copy_model, "ngram", max_num_seqs=1, tensor_parallel_size=1, **options) as llm:
        for name, schema in ("none", None), ("record", record_schema()):
            params = SamplingParams(max_tokens=args.max_tokens, json_schema=schema)
            answers = llm.chat(chats, params, thinking=False)
            tokens = sum(len(answer.token_ids) - 1 for answer in answers)
            rounds = sum(answer.stats.rounds for answer in answers)
            whole = sum(_is_a_record(answer.text) for answer in answers)
            yield {
                "schema": name,
                "tokens": tokens,
                "rounds": rounds,
                "acceptance": tokens / rounds if rounds else None,
                "with all five fields": f"{whole} of {len(answers)}",
            }


def _is_a_record(text: str) -> bool:
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return isinstance(value, dict) and value.keys() == _EXAMPLE.keys()

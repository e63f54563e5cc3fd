"""Records what a release promises into a new folder, which is then never edited.

With PYTHONPATH naming the installed release, and then this checkout:

    python -P -m tests.released.record tests/released/NAME
"""

import json
import sys
import tempfile
from pathlib import Path

from kdtree_jax import convert, generate
from tests.released import calls, interface
from tests.support import toy

# It fits `calls.TARGET`: Kimi's layout, with one dense layer and one of INT4 experts.
SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
DRAFTER = toy.DRAFTER | SMALL | {"head_dim": 8, "num_target_layers": 2}
DRAFTER |= {"dflash_config": {"mask_token_id": toy.MASK, "target_layer_ids": [1, 0]}}
# Between them, the finished entries have every setting and every kind of prompt.
ENTRIES = [
    {"id": "text", "prompt": "né", "stop": ["zz", "\n\n"], "stop_token_ids": [5], "seed": 1},
    {"id": 2, "prompt_ids": [1, 2], "temperature": 1, "top_p": 0.9, "top_k": 9, "seed": 2},
    {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "ignore_eos": True},
    {"prompt_ids": [3], "temperature": 0.5, "min_p": 0.1, "seed": 3, "max_tokens": 4},
    {"prompt": "a", "n": 2, "temperature": 1, "seed": 5, "answer": [1, "é"], "best_of": 1},
    {"prompt": "a", "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2},
    {"prompt": "a", "logit_bias": {"9": 1, "10": -1}, "min_tokens": 2, "cache_salt": "s"},
    {"prompt_ids": [6, 7], "logprobs": 2, "prompt_logprobs": 1, "use_beam_search": False},
    {"prompt": "a", "regex": "[a-c]+"},
    {"prompt": "a", "json_schema": {"type": "object", "properties": {"b": {}, "a": {}}}},
    {"custom_id": "openai", "url": "/v1/completions", "body": {"model": "m", "prompt": "a"}},
    # The test tears this one's line, and leaves out the last.
    {"id": "torn", "prompt_ids": [4, 5], "temperature": 1.0, "seed": 4},
    {"prompt": "last", "logprobs": True},
]


def write_sections(path, sections):
    """JSON with one entry a line."""
    blocks = []
    for name, entries in sections.items():
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{" + ",\n".join(blocks) + "}\n")


def record(folder, scratch):
    drafter = toy.write_checkpoint(scratch / "drafter", DRAFTER, toy.drafter_tensors(DRAFTER))
    convert.main(["--hf-path", str(drafter), "--output", str(folder / "drafter")])
    write_sections(folder / "interface.json", interface.interface())
    token_ids, logprobs = calls.through_llm(folder)
    assert calls.through_the_pure_loop(folder) == token_ids
    (folder / "tokens.json").write_text(json.dumps({"ids": token_ids, "logprobs": logprobs}) + "\n")
    (folder / "prompts.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in ENTRIES))
    assert generate.main(calls.batch_flags(folder, folder / "results.jsonl")) == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))

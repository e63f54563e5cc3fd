"""Records what a release promises into a new folder, which is then never edited.

With PYTHONPATH naming the installed release, and then this checkout:

    python -P -m tests.released.record tests/released/VERSION
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released import calls, interface
from tests.support import toy

# Kimi's layout, with one dense layer and one of INT4 experts, as small as it goes.
SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
TARGET = toy.TARGET | SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2}
TARGET |= {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
TARGET |= {"n_routed_experts": 4, "moe_intermediate_size": 32}
DRAFTER = toy.DRAFTER | SMALL | {"head_dim": 8, "num_target_layers": 2}
DRAFTER |= {"dflash_config": {"mask_token_id": toy.MASK, "target_layer_ids": [1, 0]}}
# Between them, the finished entries have every setting and every kind of prompt.
ENTRIES = [
    {"id": "text", "prompt": "né", "stop": ["zz", "\n\n"], "stop_token_ids": [5], "seed": 1},
    {"id": 2, "prompt_ids": [1, 2], "temperature": 1, "top_p": 0.9, "top_k": 9, "seed": 2},
    {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "ignore_eos": True},
    {"prompt_ids": [3], "temperature": 0.5, "min_p": 0.1, "seed": 3, "max_tokens": 4},
    {"id": "torn", "prompt_ids": [4, 5], "temperature": 1.0, "seed": 4},
    {"prompt": "last", "logprobs": True},
]


def python(*arguments):
    # -P keeps this checkout off the path, so that the release is what runs.
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def write_sections(path, sections):
    """JSON with one entry a line."""
    blocks = []
    for name, entries in sections.items():
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{" + ",\n".join(blocks) + "}\n")


def record(folder, scratch):
    target = toy.write_like_kimi(scratch / "target", TARGET, toy.target_tensors(TARGET))
    toy.write_tokenizer(target)
    drafter = toy.write_checkpoint(scratch / "drafter", DRAFTER, toy.drafter_tensors(DRAFTER))
    for source in (target, drafter):
        python("-m", "kdtree_jax.convert", "--hf-path", source, "--output", folder / source.name)
    write_sections(folder / "interface.json", json.loads(python(interface.__file__)))
    token_ids, logprobs = calls.through_llm(folder)
    assert calls.through_the_pure_loop(folder) == token_ids
    (folder / "tokens.json").write_text(json.dumps({"ids": token_ids, "logprobs": logprobs}) + "\n")
    (folder / "prompts.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in ENTRIES))
    python(*calls.batch_command(folder, folder / "results.jsonl"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))

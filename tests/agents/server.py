"""`serve` with Kimi's tokenizer, template and context, and a script in the place of its weights.

Prompts are rendered, grammars are built and outputs are parsed as ever. Every scripted token must
pass its request's grammar. Nothing is computed, so cache hits are counted from the pages' hashes.

    python -m tests.agents.server AGENT SCRATCH [serve's flags]
"""

import json
import os
import shutil
import sys
from itertools import batched, count, takewhile
from pathlib import Path

from kdtree_jax import serve
from kdtree_jax.engine.delta import Delta
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.loop import EngineLoop
from kdtree_jax.scheduler.sequence import Sequence
from kdtree_jax.text.grammar.matcher import Matcher, allows
from pallas_kernels.attention.geometry import PAGE_SIZE
from tests.agents.script import Script

SMALL_TEXT = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "q_lora_rank", "kv_lora_rank"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1),
}


def write_model(folder):
    files = Path(os.environ["KDTREE_KIMI_FILES"])
    folder.mkdir()
    for name in "tokenizer_config.json", "tiktoken.model", "chat_template.jinja":
        shutil.copy(files / name, folder)
    config = json.loads((files / "config.json").read_text())
    config["text_config"] |= SMALL_TEXT
    config["vision_config"] |= {"text_hidden_size": 64, "vt_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def follow(script, scratch):
    """Makes the engine answer each request at once, and writes down what it was asked."""
    known_pages = set()
    numbers = count()

    def add(loop, caller, index, prompt_ids, params, grammar=None, images=()):
        compiler = loop.runner.grammars
        prompt = compiler.tokenizer.decode(prompt_ids)
        kind, answer = script.answer(prompt, len(images))
        ids = compiler.tokenizer.encode(answer, allow_special=True)
        matcher = grammar and Matcher(compiler, grammar)
        for token_id in ids if matcher else ():
            if not allows(matcher.next_mask(), token_id):
                kind = f"forbidden by the grammar: {kind}"
                break
            matcher.extend([token_id])

        whole = Sequence.of(caller, index, prompt_ids + ids[:-1], params, 0)
        whole.images = images
        hashes = list(map(whole.page_hash, range(len(whole.token_ids) // PAGE_SIZE)))
        hits = takewhile(known_pages.__contains__, hashes[: (len(prompt_ids) - 1) // PAGE_SIZE])
        cached = PAGE_SIZE * len(list(hits))
        known_pages.update(hashes)

        (scratch / f"prompt-{next(numbers):03}.txt").write_text(prompt + answer)
        facts = {"kind": kind, "tokens": len(prompt_ids), "cached": cached, "images": len(images)}
        with (scratch / "requests.jsonl").open("a") as file:
            print(json.dumps(facts), file=file)
        deltas = [Delta(index, list(some), cached_tokens=cached) for some in batched(ids, 4)]
        deltas[-1] = deltas[-1]._replace(finish_reason="stop")
        loop.ledger._deliver(caller, deltas)

    EngineLoop.add = add
    Engine.warm_up = lambda engine: None


if __name__ == "__main__":
    agent, scratch = sys.argv[1], Path(sys.argv[2])
    follow(Script(agent, scratch / "project"), scratch)
    small = "--load-format", "dummy", "--tree-budget", "0", "--max-num-seqs", "1", "-tp", "1"
    flags = [str(write_model(scratch / "model")), *small, *sys.argv[3:]]
    serve.command.run(lambda: serve.main(flags))

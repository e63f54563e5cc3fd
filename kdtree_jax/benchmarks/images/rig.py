"""The model and the processes that the cases share."""

import argparse
import json
import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from kdtree_jax.benchmarks.common import kimi_share, transformers_baseline
from kdtree_jax.cli.command import note
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.images.sizing import PREPROCESSOR_FILE, Sizing
from kdtree_jax.layers.vision_config import VisionConfig
from kdtree_jax.loading.locate import CONFIG_FILE, locate
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.text import files
from kdtree_jax.text.tiktoken_vocabulary import Vocabulary

Results = Iterator[tuple[str, Any]]  # what was measured, and its value

_TEMPLATE = """\
{% for turn in messages %}{{ turn.role }}: {% if turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content %}{{ part.text or "<|media_pad|>" }}{% endfor %}{% endif %}
<|im_end|>{% endfor %}assistant: """


class Rig:
    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        """`stack` ends what this starts."""
        self.args = args
        self.repeats = require_int("--repeats", args.repeats, 1)
        self.tower_ms: float | None = None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.vision = _write_model(args, folder)
        self.sizing = Sizing.read(folder, self.vision.patch_size)
        # torch gets a process of its own, where it loads meanwhile and can harm no other case.
        spawn = multiprocessing.get_context("spawn")
        self.torch_process = stack.enter_context(ProcessPoolExecutor(1, spawn))
        if "transformers" in args.cases:
            self.torch_process.submit(transformers_baseline.import_vision_tower)
        start = time.perf_counter()
        self.config, weights = kimi_share.load(argparse.Namespace(**vars(args) | {"model": folder}))
        self.weights = jax.block_until_ready(weights)
        note(f"made the weights in {time.perf_counter() - start:.0f} s")

    @cached_property
    def runner(self) -> ModelRunner:
        return self.config.make_runner(self.weights)

    def median_ms(self, work: Callable[[], Any]) -> float:
        """`work` returns arrays to wait for. Its first call does not count."""
        seconds = []
        for _ in range(1 + self.repeats):
            start = time.perf_counter()
            jax.block_until_ready(work())
            seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds[1:])


def _write_model(args: argparse.Namespace, folder: Path) -> VisionConfig:
    """`--model`'s description with `--text-layers`, and with a tokenizer, which a preset lacks."""
    source = locate(args.model)
    if (vision := VisionConfig.from_config(source.config())) is None:
        raise UserError(f"{args.model} has no vision tower")
    config = dict(source.config().values)
    if args.text_layers is not None:
        layers = require_int("--text-layers", args.text_layers, 1)
        config["text_config"] = config["text_config"] | {"num_hidden_layers": layers}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    borrowed = [source.folder / PREPROCESSOR_FILE]
    if args.tokenizer is None:
        _write_byte_tokenizer(folder, vision.placeholder_id)
    else:
        borrowed += [Path(args.tokenizer, name) for name in files.TOKENIZER_FILES]
    for path in filter(Path.exists, borrowed):
        shutil.copy(path, folder)
    return vision


def _write_byte_tokenizer(folder: Path, placeholder_id: int) -> None:
    Vocabulary([bytes([byte]) for byte in range(256)]).write(folder / files.VOCABULARY_FILE)
    controls = {256: {"content": "<|im_end|>"}, placeholder_id: {"content": "<|media_pad|>"}}
    described = {"added_tokens_decoder": controls, "chat_template": _TEMPLATE}
    (folder / files.CONFIG_FILE).write_text(json.dumps(described))

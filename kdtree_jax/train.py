"""Trains a small Kimi-architecture target with its tokenizer, or a drafter for any target."""

import argparse
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax

from kdtree_jax.cli import command, model_flags, prompts
from kdtree_jax.config import EngineConfig
from kdtree_jax.drafters import read_drafter_config
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.errors import UserError, require_int, require_positive
from kdtree_jax.loading import orbax
from kdtree_jax.loading.atomic import check_replaceable
from kdtree_jax.loading.locate import MANIFEST_FILE, load_tokenizer, locate
from kdtree_jax.options import Options
from kdtree_jax.targets.kimi import KimiConfig
from kdtree_jax.training.bpe import write_tokenizer
from kdtree_jax.training.corpus import DEFAULT_SOURCES, Corpus, token_stream
from kdtree_jax.training.drafter import roll_out, train_drafter
from kdtree_jax.training.from_chats import train_from_chats
from kdtree_jax.training.optimize import Schedule
from kdtree_jax.training.target import TargetTrainer

_NOT_FOR_CHATS = "data", "batch_size", "rollouts", "rollout_batch_size", "rollout_length"
_ONLY_FOR_CHATS = (
    *("init", "markov_rank", "resume", "batch_tokens", "save_every", "max_tokens", "temperature"),
    *("max_num_seqs", "system_prompt", "ignore_chat_template", "allow_special", "no_thinking"),
)
_CHATS_HELP = (
    "Trains on a batch file, whose missing answers the target writes. By default the drafter is a "
    "new DSpark that is sized for the target, --steps makes five passes, and --learning-rate is "
    "6e-4, or 2e-5 with --init."
)


def make_parser(*, for_chats: bool = False) -> argparse.ArgumentParser:
    parser = command.Parser(prog="python -m kdtree_jax.train", description=__doc__)
    stages = parser.add_subparsers(required=True, metavar="STAGE")
    target = stages.add_parser("target", help="a tokenizer and a target, from scratch")
    target.set_defaults(run=_train_target, config="preset:demo")
    drafter = stages.add_parser("drafter", help="a drafter, from your chats or from Python files")
    drafter.set_defaults(run=_train_drafter, config="preset:demo-dflash")
    for stage in (target, drafter):
        add = stage.add_argument
        add("--output", required=True, type=Path, metavar="DIR")
        add("--overwrite", action="store_true", help="replace a checkpoint in DIR")
        add("--config", help="a preset, or a folder with a config.json (default: %(default)s)")
        add("--data", nargs="+", default=DEFAULT_SOURCES, help="stdlib, packages or folders")
        add("--steps", type=int, default=8000)
        add("--batch-size", type=int, default=32)
        add("--learning-rate", type=float, default=4e-3)
        add("--seed", type=int, default=0)
    add = drafter.add_argument
    add("--model", default="demo", help="the target")
    model_flags.add_option_flags(drafter, ["tensor_parallel_size", "dtype"])
    add("--rollouts", type=int, default=40960, help="prompts for the target to continue")
    add("--rollout-batch-size", type=int, default=1024)
    add("--rollout-length", type=int, default=512, help="the longest prompt plus its continuation")
    _add_chat_flags(drafter.add_argument_group("on chats", _CHATS_HELP))
    if for_chats:  # these then depend on the target and the file
        drafter.set_defaults(config=None, steps=None, learning_rate=None)
    return parser


def _add_chat_flags(group: Any) -> None:
    add = group.add_argument
    add("--chats", type=Path, metavar="FILE", help="a batch file, with or without the answers")
    add("--init", metavar="DRAFTER", help="start from this drafter")
    add("--markov-rank", type=int, help="adds DSpark's head to a DFlash drafter; 0 trains DFlash")
    add("--resume", action="store_true", help="finish an interrupted training")
    add(
        "--batch-tokens",
        type=int,
        default=16384,
        help="of a step, and the longest chat (default: %(default)s)",
    )
    add("--save-every", type=int, default=500, metavar="STEPS", help="(default: %(default)s)")
    add(
        "--max-tokens",
        type=int,
        default=2048,
        help="for entries that set none (default: %(default)s)",
    )
    add("--temperature", type=float, default=1.0, help="the same (default: %(default)s)")
    model_flags.add_option_flags(group, ["max_num_seqs"])
    prompts.add_template_flags(group)


def _refuse_if_given(args: argparse.Namespace, names: tuple[str, ...], problem: str) -> None:
    defaults = make_parser().parse_args(["drafter", "--output", "."])
    for name in names:
        if getattr(args, name) != getattr(defaults, name):
            raise UserError(f"--{name.replace('_', '-')} {problem}")


def main(argv: list[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    if getattr(args, "chats", None) is None:
        _train_from_files(args)
    else:
        args = make_parser(for_chats=True).parse_args(argv)
        _refuse_if_given(args, _NOT_FOR_CHATS, "is for Python files, and does not go with --chats")
        if args.init is not None and args.config is not None:
            raise UserError("--init has a config of its own; drop --config")
        train_from_chats(args)
    command.note(f"wrote {args.output}")


def _train_from_files(args: argparse.Namespace) -> None:
    check_replaceable(args.output, overwrite=args.overwrite, marker=MANIFEST_FILE)
    schedule = Schedule(
        require_int("--steps", args.steps, 1),
        require_int("--batch-size", args.batch_size, 1),
        require_positive("--learning-rate", args.learning_rate),
        require_int("--seed", args.seed, 0, 2**31 - 1),
    )
    args.run(args, schedule)


def _train_target(args: argparse.Namespace, schedule: Schedule) -> None:
    source = locate(args.config)
    config = KimiConfig.from_config(source.config())
    corpus = Corpus.read(args.data)
    with tempfile.TemporaryDirectory() as scratch:
        description = Path(scratch)
        shutil.copyfile(source.folder / "config.json", description / "config.json")
        write_tokenizer(corpus.train, config.vocab_size, description)
        tokenizer = load_tokenizer(description)
        train, held_out = (
            token_stream(side, tokenizer, config.max_positions + 1) for side in corpus
        )
        command.note(f"training: {len(corpus.train):,} files, {len(train):,} tokens")
        command.note(f"held out: {len(corpus.held_out):,} files, {len(held_out):,} tokens")

        trainer = TargetTrainer(config, "float32" if jax.default_backend() == "cpu" else "bfloat16")
        parameters = trainer.train(train, schedule)
        orbax.save(args.output, description, trainer.export(parameters), overwrite=args.overwrite)
    loss = trainer.held_out_loss(parameters, held_out, schedule.batch_size)
    token_bytes = sum(len(text.encode()) for text in corpus.held_out) / len(held_out)
    bits = loss / math.log(2) / token_bytes
    command.say(f"held-out loss: {loss:.3f} nats a token, {bits:.3f} bits a byte")


def _train_drafter(args: argparse.Namespace, schedule: Schedule) -> None:
    _refuse_if_given(args, _ONLY_FOR_CHATS, "needs --chats")
    source = locate(args.config, demo_part="drafter")
    config = read_drafter_config(source.config())
    if type(config) is not DFlashConfig or config.has_own_head or config.depth == config.block_size:
        raise UserError(f"{args.config} is no plain DFlash drafter, so it needs --chats")
    options = Options(
        model=args.model,
        tensor_parallel_size=args.tensor_parallel_size,
        dtype=args.dtype,
        tree_budget=0,
    )
    engine_config = EngineConfig.make(options)
    target = engine_config.blueprint.target.config
    config.check_fits(target)
    sizes = {
        "count": require_int("--rollouts", args.rollouts, 1),
        "batch_size": require_int("--rollout-batch-size", args.rollout_batch_size, 1),
        "length": require_int(
            "--rollout-length", args.rollout_length, 3 * config.block_size, target.max_positions
        ),
    }
    stream = token_stream(
        Corpus.read(args.data).train, engine_config.inputs.require_tokenizer(), sizes["length"]
    )
    weights = engine_config.blueprint.load()
    rollouts = roll_out(weights, stream, **sizes, seed=schedule.seed)
    arrays = train_drafter(weights, config, rollouts, schedule)
    orbax.save(args.output, source.folder, arrays, overwrite=args.overwrite)


if __name__ == "__main__":
    command.run(main)

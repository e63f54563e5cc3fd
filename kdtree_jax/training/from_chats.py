"""`train drafter --chats`: checks everything, has the target answer, and trains a drafter."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from kdtree_jax.cli.chats import read_questions
from kdtree_jax.cli.command import note, say
from kdtree_jax.cli.results_file import describe_model, open_results
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError, require_int, require_positive
from kdtree_jax.loading.atomic import check_replaceable
from kdtree_jax.loading.fingerprint import Fingerprint, short_hash
from kdtree_jax.loading.locate import MANIFEST_FILE
from kdtree_jax.options import Options
from kdtree_jax.training.answers import Entries, read_answers, write_answers
from kdtree_jax.training.batches import Chat, hold_out, in_groups, shuffled_groups
from kdtree_jax.training.distil import NEW_WEIGHTS_RATE, Distiller
from kdtree_jax.training.optimize import Schedule
from kdtree_jax.training.starting_point import StartingPoint
from kdtree_jax.training.teacher import whole_passes
from kdtree_jax.training.unfinished import Unfinished, save_checkpoint

FINE_TUNING_RATE = 2e-5
PASSES = 5
_REPORT_SECONDS = 30


def train_from_chats(args: argparse.Namespace) -> None:
    _check_numbers(args)
    output = args.output.expanduser().resolve()
    unfinished = Unfinished(output)
    if unfinished.has_work and not args.resume:
        raise UserError(
            f"{unfinished.folder} holds an unfinished training; pass --resume, or delete it"
        )
    check_replaceable(
        output, overwrite=args.overwrite or unfinished.has_state, marker=MANIFEST_FILE
    )

    defaults = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature)
    questions = read_questions(args.chats, defaults, args.seed)
    sizes = {
        name: getattr(args, name) for name in ("tensor_parallel_size", "max_num_seqs", "dtype")
    }
    config = EngineConfig.make(Options(args.model, tree_budget=0, **sizes))
    start = StartingPoint.choose(
        config.blueprint.target.config,
        init=args.init,
        shapes=args.config,
        markov_rank=args.markov_rank,
    )
    for source in filter(None, (start.source, config.blueprint.target_source)):
        if source.folder.is_relative_to(output):
            raise UserError(f"--output would replace {source.name}; choose another folder")
    entries = Entries.check(questions, args, config)
    model = describe_model(args.model, config.blueprint)
    job = _describe_job(args, entries, start, model)
    unfinished.require_same(job)

    unfinished.folder.mkdir(parents=True, exist_ok=True)
    # The open file is also the lock that keeps a second process out.
    with open_results(unfinished.answers, entries.unanswered, resume=True) as results:
        results.require_same(model)
        weights = config.blueprint.load(fingerprint := Fingerprint())
        model["weights"] = job["the target's weights"] = str(fingerprint)
        results.require_same(model)
        unfinished.require_same(job)
        write_answers(entries.unanswered, results, model, config, weights)
        chats, held_out = hold_out(
            entries.answered + read_answers(entries.unanswered, unfinished.answers)
        )
        schedule = _make_schedule(args, chats, held_out)
        distiller = Distiller(weights, start.config, start.arrays(args.seed), start.added, schedule)
        done, distiller.learner = unfinished.restore(distiller.learner)

        def save(step: int) -> None:
            if step < schedule.steps:  # first, so that a saved drafter can always be resumed
                unfinished.save(job, step, distiller.learner)
            save_checkpoint(output, start.values, distiller.arrays(), start.source)

        _run(distiller, schedule, chats, held_out, done=done, save_every=args.save_every, save=save)
    unfinished.remove()


def _check_numbers(args: argparse.Namespace) -> None:
    require_int("--batch-tokens", args.batch_tokens, 3)
    require_int("--save-every", args.save_every, 1)
    require_int("--max-tokens", args.max_tokens, 2)
    require_int("--seed", args.seed, 0, 2**31 - 1)
    if args.steps is not None:
        require_int("--steps", args.steps, 1)
    if args.markov_rank is not None:
        require_int("--markov-rank", args.markov_rank, 0)
    if args.learning_rate is not None:
        require_positive("--learning-rate", args.learning_rate)


def _describe_job(
    args: argparse.Namespace, entries: Entries, start: StartingPoint, model: dict[str, str]
) -> dict[str, Any]:
    flags = "steps", "batch_tokens", "learning_rate", "seed"
    return {f"--{flag}".replace("_", "-"): getattr(args, flag) for flag in flags} | {
        "--dtype": model["dtype"],
        "whether it has --init": args.init is not None,
        "the chats or their settings": entries.hash(),
        "the drafter's config": short_hash(start.values),
        "the target's config": model["config"],
    }


def _make_schedule(args: argparse.Namespace, chats: list[Chat], held_out: list[Chat]) -> Schedule:
    """Its batch is in tokens, and no larger than the chats need."""
    needed = max(sum(chat.room for chat in chats), *(chat.room for chat in held_out))
    size = whole_passes(min(args.batch_tokens, needed))
    steps = args.steps or PASSES * sum(1 for _ in in_groups(chats, size))
    rate = args.learning_rate or (NEW_WEIGHTS_RATE if args.init is None else FINE_TUNING_RATE)
    for name, side in ("training", chats), ("held out", held_out):
        tokens = sum(len(chat.tokens) - chat.answer_start for chat in side)
        note(f"{name}: {len(side):,} chats, with {tokens:,} tokens of answers")
    return Schedule(steps, size, rate, args.seed)


def _run(
    distiller: Distiller,
    schedule: Schedule,
    chats: list[Chat],
    held_out: list[Chat],
    *,
    done: int,
    save_every: int,
    save: Callable[[int], None],
) -> None:
    def report_acceptance(step: int) -> None:
        acceptance = distiller.acceptance(held_out)
        say(f"step {step}: the chain gives {acceptance:.3f} tokens a round on held-out chats")

    report_acceptance(done)
    groups = shuffled_groups(chats, schedule.batch_size, schedule.seed)
    started = reported = time.perf_counter()
    losses = []
    for step, group in enumerate(islice(groups, done, schedule.steps), done + 1):
        losses.append(distiller.step(group, step))
        saves = step % save_every == 0 or step == schedule.steps
        # The newest loss is left unread, so that the next batch is packed while this step runs.
        if not all(map(math.isfinite, losses[-2 : None if saves else -1])):
            raise UserError(f"training diverged by step {step}; lower --learning-rate")
        now = time.perf_counter()
        if saves or now - reported > _REPORT_SECONDS:
            loss = statistics.fmean(map(float, losses))
            note(f"step {step} of {schedule.steps}: loss {loss:.3f}, {now - started:.0f} s")
            losses, reported = [], now
        if saves:
            save(step)
            report_acceptance(step)

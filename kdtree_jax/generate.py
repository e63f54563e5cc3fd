"""Generates text with DDTree speculative decoding. Text goes to stdout and the rest to stderr."""

import argparse
import sys
from itertools import islice
from pathlib import Path

import jax
from tqdm import tqdm

from kdtree_jax.cli import (
    command,
    hosts,
    model_flags,
    prompts,
    prompts_file,
    results,
    sampling_flags,
)
from kdtree_jax.cli.command import note, say
from kdtree_jax.cli.results_file import Job, Results, describe_model, open_results
from kdtree_jax.cli.show_tree import tree_printer
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError
from kdtree_jax.loading.fingerprint import Fingerprint
from kdtree_jax.text.messages import Message, require_unicode

_NEEDS = {"device_memory": "dry_run", "output": "prompts_file", "resume": "output"}


def make_parser() -> argparse.ArgumentParser:
    parser = command.Parser(prog="python -m kdtree_jax.generate", description=__doc__)
    prompts.add_prompt_flags(parser)
    sampling_flags.add_sampling_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print each completion as one line of JSON")
    add("--output", type=Path, metavar="FILE", help="where --prompts-file's results go")
    add("--resume", action="store_true", help="finish an interrupted --output file")
    add("--show-tree", action="store_true", help="draw each round's tree on stderr")
    add("--dry-run", action="store_true", help="print the memory plan and load nothing")
    add("--device-memory", metavar="CARD", help="with --dry-run: h200, rtx-pro-6000, 96GiB, ...")
    model_flags.add_model_flags(parser)
    hosts.add_host_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    for flag, needed in _NEEDS.items():
        if getattr(args, flag) and not getattr(args, needed):
            raise UserError(f"--{flag} needs --{needed}".replace("_", "-"))
    if args.image and args.prompts_file:
        raise UserError("--image is for one prompt; put a batch's images in its entries' messages")
    hosts.join(args)
    if args.dry_run:
        say(model_flags.make_config(args, dry_run=True).plan.describe())
        return 0
    params = SamplingParams(**{name: getattr(args, name) for name in prompts_file.SETTINGS})
    # Each of these checks all that the user typed before the long load.
    if args.prompts_file:
        return _many_prompts(args, params)
    (_chat if args.chat else _one_prompt)(args, params)
    return 0


def _one_prompt(args: argparse.Namespace, params: SamplingParams) -> None:
    prompt = prompts.read_prompt(args)
    config = model_flags.make_config_to_run(args)
    request = prompts.make_request(args, config, prompt, params)
    _show(args, _load(args, config), request)


def _chat(args: argparse.Namespace, params: SamplingParams) -> None:
    if args.num_processes:
        raise UserError("--chat reads one terminal, so it cannot run on several hosts")
    if params.n > 1:
        raise UserError("--chat keeps one history, so it cannot take --n")
    images = prompts.read_images(args)
    config = model_flags.make_config_to_run(args)
    prompts.make_chat_request(args, config, [prompts.make_turn("", images)], params)
    client = _load(args, config)
    history = list[Message]()
    while True:
        note("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if not line.strip():
            continue
        try:
            text = require_unicode(line.rstrip("\r\n"), "the message")
            turn = prompts.make_turn(text, () if history else images)
            request = prompts.make_chat_request(args, config, [*history, turn], params)
        except UserError as error:  # one message that is too long should not end the session
            note(f"error: {error}")
            continue
        history += [turn, {"role": "assistant", "content": _show(args, client, request).text}]


def _many_prompts(args: argparse.Namespace, params: SamplingParams) -> int:
    """Returns the exit status. An entry that fails gets a line with its error."""
    if args.resume and args.num_processes:
        raise UserError("--resume cannot run on several hosts, since only one sees the results")
    entries = prompts_file.read(args.prompts_file, params)
    config = model_flags.make_config_to_run(args)
    jobs = [Job(entry, entry.request(args, config)) for entry in entries]
    with open_results(args.output, jobs, resume=args.resume) as output:
        if output.done < len(jobs) or output.earlier_model is not None:
            _finish(args, config, jobs[output.done :], output)
    if output.failed:
        note(f"error: {output.failed} of {len(jobs)} entries failed; their lines have an error")
    return 1 if output.failed else 0


def _finish(
    args: argparse.Namespace, config: EngineConfig, jobs: list[Job], output: Results
) -> None:
    """With no job left it still reads the weights, since they may have been replaced in place."""
    model = describe_model(args.model, config.blueprint)
    output.require_same(model)  # most mix-ups show before the long load
    weights = config.blueprint.load(fingerprint := Fingerprint())
    model["weights"] = "dummy" if config.blueprint.dummy else str(fingerprint)
    if fingerprint.of_vision is not None:
        model["vision"] = fingerprint.of_vision
    output.require_same(model)
    if not jobs:
        return

    pending = _load(args, config, weights).results(job.request for job in jobs)
    progress = {"initial": output.done, "total": output.done + len(jobs)}
    for entry, request in tqdm(jobs, unit="prompt", disable=jax.process_index() != 0, **progress):
        if error := output.write(model, list(islice(pending, request.params.n))):
            note(f"error: {entry.where}: {error}")
    next(pending, None)  # ends the call, which may warn of a useless drafter


def _load(
    args: argparse.Namespace, config: EngineConfig, weights: Weights | None = None
) -> EngineClient:
    observer = tree_printer(config.blueprint.tokenizer) if args.show_tree else None
    return EngineClient(config, observer, weights)


def _show(args: argparse.Namespace, client: EngineClient, request: Request) -> Completion:
    """Prints each sample, and returns the last."""
    if args.json:
        for completion in client.complete([request]):
            say(results.json_line(completion))
        return completion
    events = client.stream([request])
    # Text that streamed between the trees would be scattered over the terminal.
    return results.print_stream(
        list(events) if args.show_tree else events, auto=args.tree_budget == "auto"
    )


if __name__ == "__main__":
    command.run(main)

"""Serves a model over HTTP, with OpenAI's and Anthropic's endpoints."""

import argparse
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

import jax

from kdtree_jax.cli import command, hosts, log, model_flags, process, start_report
from kdtree_jax.cli.translating_parser import TranslatingParser
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import parse_json
from kdtree_jax.hosts.job import Job
from kdtree_jax.loading.device_memory import COMMAND_FRACTION, fraction_variable
from kdtree_jax.server import followers
from kdtree_jax.server.model import REASONING_FIELDS, ServedModel
from kdtree_jax.server.options import SWITCH_SECONDS, ServerOptions

# Each doubling of the batch is more to compile before the start, and a CPU gains little from it.
_CPU_SLOTS = 4
_GPU_SLOTS = 32


def make_parser() -> argparse.ArgumentParser:
    parser = TranslatingParser(prog="python -m kdtree_jax.serve", description=__doc__)
    add = parser.add_argument_group("server").add_argument
    add("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="callers must send one of these (default: those in KDTREE_API_KEY or VLLM_API_KEY)",
    )
    add(
        "--share-prefix-cache",
        action="store_true",
        help="share cached pages between keys and end users, who can then tell what others sent",
    )
    add(
        "--admin-key",
        metavar="KEY",
        help="opens the routes that pause and update the model (default: KDTREE_ADMIN_KEY)",
    )
    add("--open-metrics", action="store_true", help="/metrics and /load need no key")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: --model as it is typed")
    add("--any-model-name", action="store_true", help="answer whatever model a request names")
    add(
        "--default-chat-template-kwargs",
        metavar="JSON",
        default="{}",
        help="the chat template's variables, where a request does not set them",
    )
    add(
        "--reasoning-field",
        choices=REASONING_FIELDS,
        default=REASONING_FIELDS[0],
        help="the name of reasoning in a chat's stream (default: %(default)s)",
    )
    limits = {
        "max_queued_requests": "that wait for a slot; more get a 503",
        "max_body_bytes": "of a request",
        "max_image_bytes": "of base64 that a request may have besides, if the model reads images",
        "drain_seconds": "that running requests get after SIGTERM",
        "stall_seconds": "without progress, after which /health fails",
    }
    for name, meaning in limits.items():
        add(
            f"--{name.replace('_', '-')}",
            type=int,
            default=getattr(ServerOptions, name),
            help=f"{meaning} (default: %(default)s)",
        )
    add("--no-request-log", action="store_true", help="log no line for each request")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help=f"of each card, for JAX (default: {fraction_variable()}, or {COMMAND_FRACTION})",
    )
    add("--dry-run", action="store_true", help="check the flags, print the plan and load nothing")
    add("--device-memory", metavar="CARD", help="with --dry-run: h200, rtx-pro-6000, 96GiB, ...")
    model_flags.add_model_flags(parser)
    hosts.add_host_flags(parser)
    parser.set_defaults(max_num_seqs=None)
    parser.epilog = (
        f"On a CPU, --max-num-seqs defaults to {_CPU_SLOTS}, for a quicker start. vLLM's flags "
        "work too, or are refused with their counterparts."
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    options = ServerOptions(
        api_keys=tuple(args.api_key or _keys_in_the_environment()),
        admin_key=os.environ.get("KDTREE_ADMIN_KEY") if args.admin_key is None else args.admin_key,
        share_prefix_cache=args.share_prefix_cache,
        open_metrics=args.open_metrics,
        max_queued_requests=args.max_queued_requests,
        max_body_bytes=args.max_body_bytes,
        max_image_bytes=args.max_image_bytes,
        drain_seconds=args.drain_seconds,
        stall_seconds=args.stall_seconds,
    )
    if args.device_memory and not args.dry_run:
        raise UserError("--device-memory needs --dry-run")
    _set_memory_share(args.gpu_memory_utilization)
    hosts.join(args)
    if args.dry_run:
        return _dry_run(args, options)
    if not args.process_id:
        return _serve(args, options)
    client = _load(_make_config(args))
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: followers.ask_to_drain())
    client.engine.join()
    return 0


def _dry_run(args: argparse.Namespace, options: ServerOptions) -> int:
    config = _make_config(args)
    _read_model(args, config)
    is_here = config.blueprint.target.runtime.shards <= jax.device_count()
    card = args.device_memory or (None if is_here else jax.devices()[0].device_kind)
    lines = start_report.version_line(), *_describe(args, options, config, card)
    command.say("\n".join([*lines, config.plan.describe()]))
    return 0


def _serve(args: argparse.Namespace, options: ServerOptions) -> int:
    # The web framework is slow to import, and --help and the other hosts do without it.
    from kdtree_jax.server.listener import answering_not_ready, listen
    from kdtree_jax.server.server import Server

    _allow_many_connections()
    _log_to_stderr()
    if args.no_request_log:
        logging.getLogger("kdtree_jax.server.request_log").setLevel(logging.WARNING)
    with listen(args.host, args.port, has_key=bool(options.api_keys)) as listener:
        with answering_not_ready(listener, options.secrets):
            imported = start_report.seconds_since_the_start()
            config = _make_config(args)
            model = _read_model(args, config)  # a bad default shows before the long load
            planned = start_report.seconds_since_the_start()
            start_report.tell(
                start_report.version_line(),
                *_describe(args, options, config),
                f"starting Python took {imported:.1f} s",
                f"checking and planning took {planned - imported:.1f} s",
            )
            client = _load(config)
            start_report.tell(f"ready after {start_report.seconds_since_the_start():.1f} s")
        sys.setswitchinterval(SWITCH_SECONDS)
        server = Server(client, model, options)
        server.serve_on(listener)
    log.flush()
    if (problem := server.service.health.problem) is not None:
        if (job := Job.of_several_hosts()) is not None:
            hosts.end_all(job, problem, 1)
        command.note(f"error: {problem}")
        os._exit(1)  # an orderly exit would wait for a device that may hang
    client.close()
    if server.service.preparers.is_busy:
        hosts.finish_together()
        os._exit(0)  # an orderly exit would wait for work that nobody wants any more
    return 0


def _keys_in_the_environment() -> list[str]:
    if (keys := os.environ.get("KDTREE_API_KEY")) is not None:
        return keys.split() or [""]  # a blank variable gives an empty key, which is refused
    # A script that was written for vLLM must not start an open server. Its variable is one key.
    return [key] if (key := os.environ.get("VLLM_API_KEY")) else []


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than the queue holds."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _set_memory_share(share: float | None) -> None:
    """JAX reads it when a device is first used."""
    if share is not None:
        if not 0 < share <= 1:
            raise UserError(f"--gpu-memory-utilization must be above 0 and at most 1, got {share}")
        os.environ[fraction_variable()] = str(share)


def _make_config(args: argparse.Namespace) -> EngineConfig:
    if args.max_num_seqs is None:
        on_cpu = jax.default_backend() == "cpu" and not args.device_memory
        args.max_num_seqs = _CPU_SLOTS if on_cpu else _GPU_SLOTS
    try:
        if args.dry_run:
            config = model_flags.make_config(args, dry_run=True)
        else:
            config = model_flags.make_config_to_run(args)
    except UserError as error:
        if args.gpu_memory_utilization and fraction_variable() in str(error):
            raise UserError(f"{error}; --gpu-memory-utilization sets that variable") from None
        raise
    args.translation.check(config)
    return config


def _read_model(args: argparse.Namespace, config: EngineConfig) -> ServedModel:
    flag = "--default-chat-template-kwargs"
    if not isinstance(switches := parse_json(args.default_chat_template_kwargs, flag), dict):
        raise UserError(f"{flag} must be a JSON object, got {quote(switches)}")
    return ServedModel.read(
        config,
        args.served_model_name or [args.model],
        args.reasoning_field,
        takes_any_name=args.any_model_name,
        template_defaults=switches,
    )


def _describe(
    args: argparse.Namespace, options: ServerOptions, config: EngineConfig, card: str | None = None
) -> list[str]:
    keys = f"API keys: {len(options.api_keys) or 'none'}"
    keys += f"; control routes: {'off' if options.admin_key is None else 'behind the admin key'}"
    return [*start_report.describe(config, card=card), keys, *args.translation.notes()]


def _load(config: EngineConfig) -> EngineClient:
    with start_report.phase("loading the weights"):
        client = EngineClient(config)
    with start_report.phase("compiling"):
        process.warm_up(client.engine)
    return client


def _log_to_stderr() -> None:
    handler = log.BackgroundHandler(2)
    for name, level in ("kdtree_jax.server", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False


if __name__ == "__main__":
    command.run(main)

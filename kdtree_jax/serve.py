"""Serves a model over HTTP, with OpenAI's and Anthropic's endpoints."""

import argparse
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

import jax

from kdtree_jax.cli import command, hosts, model_flags, process
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.hosts.job import Job
from kdtree_jax.server import followers
from kdtree_jax.server.model import REASONING_FIELDS, ServedModel
from kdtree_jax.server.options import SWITCH_SECONDS, ServerOptions

# Each doubling of the batch is more to compile before the start, and a CPU gains little from it.
_CPU_SLOTS = 4
_GPU_SLOTS = 32


def make_parser() -> argparse.ArgumentParser:
    parser = command.Parser(prog="python -m kdtree_jax.serve", description=__doc__)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="callers must send one of these (default: those in KDTREE_API_KEY, or none)",
    )
    add(
        "--share-prefix-cache",
        action="store_true",
        help="share cached pages between keys and end users, who can then tell what others sent",
    )
    add("--served-model-name", nargs="+", metavar="NAME", help="default: --model as it is typed")
    add(
        "--reasoning-field",
        choices=REASONING_FIELDS,
        default=REASONING_FIELDS[0],
        help="the name of reasoning in a chat's stream (default: %(default)s)",
    )
    limits = {
        "max_queued_requests": "that wait for a slot; more get a 503",
        "max_body_bytes": "of a request",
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
    model_flags.add_model_flags(parser)
    hosts.add_host_flags(parser)
    parser.set_defaults(max_num_seqs=None)
    parser.epilog = f"On a CPU, --max-num-seqs defaults to {_CPU_SLOTS}, for a quicker start."
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    options = ServerOptions(
        api_keys=tuple(args.api_key or _keys_in_the_environment()),
        share_prefix_cache=args.share_prefix_cache,
        max_queued_requests=args.max_queued_requests,
        max_body_bytes=args.max_body_bytes,
        drain_seconds=args.drain_seconds,
        stall_seconds=args.stall_seconds,
    )
    hosts.join(args)
    if not args.process_id:
        return _serve(args, options)
    client = _load(_make_config(args))
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: followers.ask_to_drain())
    client.engine.join()
    return 0


def _serve(args: argparse.Namespace, options: ServerOptions) -> int:
    # The web framework is slow to import, and --help and the other hosts do without it.
    from kdtree_jax.server.listener import answering_not_ready, listen
    from kdtree_jax.server.server import Server

    _allow_many_connections()
    with listen(args.host, args.port, has_key=bool(options.api_keys)) as listener:
        with answering_not_ready(listener):
            config = _make_config(args)
            # A bad default shows before the long load.
            names = args.served_model_name or [args.model]
            model = ServedModel.read(config, names, args.reasoning_field)
            client = _load(config)
        _log_to_stderr()
        sys.setswitchinterval(SWITCH_SECONDS)
        server = Server(client, model, options)
        server.serve_on(listener)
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
    """Spaces part them. A variable that is set but blank gives an empty key, which is refused."""
    keys = os.environ.get("KDTREE_API_KEY")
    return [] if keys is None else keys.split() or [""]


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than the queue holds."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _make_config(args: argparse.Namespace) -> EngineConfig:
    if args.max_num_seqs is None:
        args.max_num_seqs = _CPU_SLOTS if jax.default_backend() == "cpu" else _GPU_SLOTS
    return model_flags.make_config_to_run(args)


def _load(config: EngineConfig) -> EngineClient:
    client = EngineClient(config)
    process.warm_up(client.engine)
    return client


def _log_to_stderr() -> None:
    for name, level in ("kdtree_jax.server", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False


if __name__ == "__main__":
    command.run(main)

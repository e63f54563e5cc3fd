"""Serves a model over HTTP, with OpenAI's and Anthropic's endpoints."""

import argparse
import gc
import logging
import os
import signal
import sys

import jax

from kdtree_jax.cli import command, hosts, model_flags
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.server import followers
from kdtree_jax.server.listener import bind
from kdtree_jax.server.model import ServedModel
from kdtree_jax.server.options import SWITCH_SECONDS, ServerOptions

# Each doubling of the batch is more to compile before the start, and a CPU gains little from it.
_CPU_SLOTS = 4
_GPU_SLOTS = 32


def make_parser() -> argparse.ArgumentParser:
    parser = command.Parser(prog="python -m kdtree_jax.serve", description=__doc__)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", help="that callers must send (default: KDTREE_API_KEY, or none)")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: --model as it is typed")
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
        api_key=os.environ.get("KDTREE_API_KEY") if args.api_key is None else args.api_key,
        max_queued_requests=args.max_queued_requests,
        max_body_bytes=args.max_body_bytes,
        drain_seconds=args.drain_seconds,
        stall_seconds=args.stall_seconds,
    )
    hosts.join(args)
    if args.max_num_seqs is None:
        args.max_num_seqs = _CPU_SLOTS if jax.default_backend() == "cpu" else _GPU_SLOTS
    config = model_flags.make_config(args)
    if jax.process_index() == 0:
        return _serve(args, config, options)
    client = _load(config)
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: followers.ask_to_drain())
    client.engine.join()
    return 0


def _serve(args: argparse.Namespace, config: EngineConfig, options: ServerOptions) -> int:
    from kdtree_jax.server.server import Server

    # A bad default or a taken port shows before the long load. Nothing connects until it is over.
    model = ServedModel.read(config, args.served_model_name or [args.model])
    with bind(args.host, args.port, has_key=options.api_key is not None) as listener:
        client = _load(config)
        _log_to_stderr()
        sys.setswitchinterval(SWITCH_SECONDS)
        server = Server(client.engine, model, options)
        server.serve_on(listener)
    if (problem := server.service.health.problem) is None:
        client.close()
        return 0
    if (job := client.engine.hosts.job) is not None:
        hosts.end_all(job, problem, 1)
    command.note(f"error: {problem}")
    os._exit(1)  # an orderly exit would wait for a device that may hang


def _load(config: EngineConfig) -> EngineClient:
    client = EngineClient(config)
    client.engine.warm_up()
    gc.freeze()  # or a full collection would walk all that compiling left, and pause every stream
    return client


def _log_to_stderr() -> None:
    for name, level in ("kdtree_jax.server", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False


if __name__ == "__main__":
    command.run(main)

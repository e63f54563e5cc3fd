"""DDTree speculative decoding for Kimi K2.6 in JAX."""

import runpy
import sys

from kdtree_jax.cli import command

# Each is a module of this package, imported only when it is chosen.
COMMANDS = {
    "generate": "generate text from a prompt, a chat or a file of prompts",
    "serve": "serve a model over HTTP, to OpenAI's and Anthropic's clients",
    "check": "check that this machine can serve a model, before its weights are here",
    "convert": "convert a Hugging Face checkpoint to Orbax",
    "bench": "run a benchmark",
    "train": "train a small target or a drafter",
}


def main() -> None:
    """The `kdtree-jax` script: `kdtree-jax NAME ...` is `python -m kdtree_jax.NAME ...`."""
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        name = sys.argv.pop(1)
        runpy.run_module(f"kdtree_jax.{name}", run_name="__main__")
    else:
        command.run(_explain)


def _explain() -> None:
    """Prints the help or the version, or says that no command was named."""
    parser = command.Parser(prog=command.SCRIPT, description=__doc__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    parser.parse_args(sys.argv[1:2])
    parser.error("the first argument must be a command")


if __name__ == "__main__":
    main()

"""The public signatures and flags of whichever kdtree_jax is on the path."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import typing
from unittest import mock

import kdtree_jax
from kdtree_jax import __main__ as script

# The benchmarks' flags are no promise.
COMMANDS = sorted(script.COMMANDS.keys() - {"bench"})
METHODS = {
    "LLM": [name for name in vars(kdtree_jax.LLM) if not name.startswith("_")],
    "tokenizer": ("encode", "decode", "apply_chat_template"),
}


def default(value):
    """None, False, 0 and () all mean off, and a later release may take one for another."""
    return repr(value) if value else "off"


def signature(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    public = {name: getattr(kdtree_jax, name) for name in kdtree_jax.__all__}
    owners = public | {"tokenizer": kdtree_jax.load_tokenizer("demo")}
    for owner, names in METHODS.items():
        public |= {f"{owner}.{name}": getattr(owners[owner], name) for name in names}
    return {
        name: signature(value)
        for name, value in public.items()
        if callable(value) and not isinstance(value, enum.EnumType)
    }


def flags(parser, command):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subcommand in action.choices.items():
                yield from flags(subcommand, f"{command} {name}")
        for flag in set(action.option_strings) - {"-h", "--help"}:
            facts = {
                "required": action.required,
                "default": default(action.default),
                "values": {0: [0], "?": [0, 1], "*": [0, 1, 2], "+": [1, 2]}.get(action.nargs, [1]),
                "choices": action.choices and list(action.choices),
            }
            yield f"{command} {flag}", facts


def parser_of(command):
    """The parser that `python -m kdtree_jax.COMMAND --help` would print."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(f"kdtree_jax.{command}").main(["--help"])
    return print_help.call_args.args[0]


def interface():
    stats = typing.get_type_hints(kdtree_jax.Completion)["stats"]
    return {
        "signatures": signatures(),
        "statuses": {status.name: status.value for status in kdtree_jax.Status},
        "stats": {field.name: True for field in dataclasses.fields(stats)},
        "flags": dict(sorted(f for name in COMMANDS for f in flags(parser_of(name), name))),
    }

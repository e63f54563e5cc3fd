"""Benchmarks. Each prints a table, a row at a time, or JSON."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import jax

from kdtree_jax.benchmarks import (
    acceptance,
    auto,
    decode,
    fp8,
    grammar,
    images,
    kernels,
    memory,
    offloading,
    overlap,
    peer,
    pretrained,
    requests,
    server,
    serving,
    start,
    training,
)
from kdtree_jax.benchmarks import round as round_times
from kdtree_jax.cli import command, model_flags

JSON_FORMAT_VERSION = 1
_ON_A_MODEL = {
    "start": start,
    "round": round_times,
    "serving": serving,
    "offloading": offloading,
    "server": server,
    "grammar": grammar,
    "images": images,
    "auto": auto,
    "decode": decode,
    "fp8": fp8,
    "acceptance": acceptance,
    "training": training,
    "pretrained": pretrained,
    "requests": requests,
    "memory": memory,
    "overlap": overlap,
}
_ON_THEIR_OWN = {"kernels": kernels, "peer": peer}
_NARROWEST_COLUMN = 9


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser(prog="python -m kdtree_jax.bench", description=__doc__)
    benchmarks = parser.add_subparsers(required=True, metavar="BENCHMARK")
    for name, module in (_ON_A_MODEL | _ON_THEIR_OWN).items():
        benchmark = benchmarks.add_parser(name, help=module.__doc__, description=module.__doc__)
        benchmark.set_defaults(run=module.run)
        benchmark.add_argument("--json", action="store_true")
        if name in _ON_A_MODEL:
            model_flags.add_model_flags(benchmark)
        module.add_flags(benchmark)  # last, so that it can change the model flags' defaults
    args = parser.parse_args(argv)
    table: list[dict[str, Any]] = []
    for line in _lines(args.run(args), keep=table):
        (command.note if args.json else command.say)(line)
    device = jax.local_devices()[0].device_kind
    if args.json:
        report = {"format_version": JSON_FORMAT_VERSION, "device": device, "rows": table}
        command.say(json.dumps(report))
    else:
        command.say(f"{device}, jax {jax.__version__}")


def _lines(rows: Iterable[dict[str, Any]], keep: list[dict[str, Any]]) -> Iterator[str]:
    """Rows that are not all known yet cannot set the widths, so their headings do."""
    known = rows if isinstance(rows, list) else []
    for names, group in groupby(rows, key=list):
        widths = [
            max(len(name), _NARROWEST_COLUMN, *(len(_cell(row.get(name))) for row in known))
            for name in names
        ]
        yield "  ".join(map(str.rjust, names, widths))
        for row in group:
            keep.append(row)
            yield "  ".join(map(str.rjust, map(_cell, row.values()), widths))


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    command.run(main)

"""What callers put in the engine's inbox, and how process 0 passes it on to other hosts."""

from dataclasses import asdict
from typing import Any, NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.text.grammar.grammar import Grammar

Submitted = tuple[list[int], SamplingParams, Grammar | None]


class Submit(NamedTuple):
    caller: int
    first_index: int
    requests: list[Submitted]  # each has its seed


class Abort(NamedTuple):
    caller: int
    request: int | None  # its index. None ends the whole call


class RunTask(NamedTuple):
    """Runs a function in the engine thread, after earlier requests and before later ones."""

    caller: int


class Stop(NamedTuple):
    pass


Command = Submit | Abort | RunTask | Stop
_KINDS = {kind.__name__: kind for kind in (Submit, Abort, RunTask, Stop)}


def to_json(commands: list[Command]) -> list[Any]:
    def fields(command: Command) -> list[Any]:
        if not isinstance(command, Submit):
            return list(command)
        requests = [(ids, asdict(params), grammar) for ids, params, grammar in command.requests]
        return [*command[:2], requests]

    return [[type(command).__name__, *fields(command)] for command in commands]


def from_json(records: list[Any]) -> list[Command]:
    def request(ids: list[int], params: dict[str, Any], grammar: list[Any] | None) -> Submitted:
        return ids, SamplingParams(**params), None if grammar is None else Grammar(*grammar)

    def command(name: str, *fields: Any) -> Command:
        if name != Submit.__name__:
            return _KINDS[name](*fields)
        caller, first_index, requests = fields
        return Submit(caller, first_index, [request(*each) for each in requests])

    return [command(*record) for record in records]

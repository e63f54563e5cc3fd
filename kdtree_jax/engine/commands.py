"""What callers put in the engine's inbox, and how process 0 passes it on to other hosts."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, starmap
from operator import itemgetter
from typing import Any, NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.text.grammar.grammar import Grammar

Submitted = tuple[list[int], SamplingParams, Grammar | None, tuple[PromptImage, ...]]
PAUSE_MODES = "keep", "wait", "abort"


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
    name: str | None = None  # of a task that every host has. None: it is in the caller's outbox
    arguments: Sequence[Any] = ()  # for a named one, as JSON


class Pause(NamedTuple):
    """No step runs from here until `Resume`."""

    caller: int
    mode: str  # what becomes of the unfinished requests: one of PAUSE_MODES


class Resume(NamedTuple):
    caller: int


class Stop(NamedTuple):
    pass


Command = Submit | Abort | RunTask | Pause | Resume | Stop
_KINDS = {kind.__name__: kind for kind in (Submit, Abort, RunTask, Pause, Resume, Stop)}


def to_json(commands: list[Command]) -> list[Any]:
    def fields(command: Command) -> list[Any]:
        if not isinstance(command, Submit):
            return list(command)
        # A prompt's samples are neighbours, so all but their settings travels once.
        prompts = [
            (ids, grammar, [image.as_json() for image in images], [asdict(each[1]) for each in run])
            for (ids, grammar, images), run in groupby(command.requests, key=itemgetter(0, 2, 3))
        ]
        return [*command[:2], prompts]

    return [[type(command).__name__, *fields(command)] for command in commands]


def from_json(records: list[Any]) -> list[Command]:
    def command(name: str, *fields: Any) -> Command:
        if name != Submit.__name__:
            return _KINDS[name](*fields)
        caller, first_index, prompts = fields
        requests = [
            (ids, SamplingParams(**params), grammar and Grammar(*grammar), images)
            for ids, grammar, described, samples in prompts
            for images in [tuple(starmap(PromptImage, described))]
            for params in samples
        ]
        return Submit(caller, first_index, requests)

    return [command(*record) for record in records]

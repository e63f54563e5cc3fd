"""Reads a command line through the table of other engines' flags."""

import difflib
import json
import re
import sys
from argparse import SUPPRESS
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kdtree_jax.cli import command
from kdtree_jax.cli.other_flags import RULES
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.options import DEMO

_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", re.DOTALL)  # name, keys, value
# It stands where a flag was taken out, or the list of an earlier flag would run on past there.
_GAP = "--translated"


class _Typed(NamedTuple):
    flag: str
    value: str
    ours: list[str]


@dataclass
class Translation:
    """The flags of a command line that the table has read."""

    typed: list[_Typed] = field(default_factory=list)

    def check(self, config: EngineConfig) -> None:
        for flag, value, _ in self.typed:
            try:
                if check := RULES[flag].check:
                    check(value, config)
            except UserError as error:
                raise UserError(f"{flag} {error}") from None

    def notes(self) -> list[str]:
        notes = [
            f"{flag} is read as {' '.join(ours)}"
            for flag, value, ours in self.typed
            if ours and ours != [f"{flag}={value}"]
        ]
        if needless := [flag for flag, _, ours in self.typed if not ours]:
            notes.append(f"not needed here: {' '.join(needless)}")
        return notes


class TranslatingParser(command.Parser):
    """It adds `translation` to the result, and moves the positional `named_model` to `model`."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, **options)
        self.add_argument(_GAP, action="store_true", help=SUPPRESS)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        own = {flag for action in self._actions for flag in action.option_strings}
        words, translation = _translate(sys.argv[1:] if args is None else args, own)
        parsed = super().parse_args(words, namespace)
        parsed.translation = translation
        if (named := parsed.named_model) is not None:
            if parsed.model not in (DEMO, named):
                self.error("the model is named twice: by --model, and by a word without a flag")
            parsed.model = named
        return parsed


def _translate(words: Sequence[str], own: Collection[str]) -> tuple[list[str], Translation]:
    """Translated flags come first, so that a flag of ours overrides them. One error names all that
    is wrong, since a recipe has many flags."""
    translation = Translation()
    kept, problems = [], []
    pending = deque(_with_json_joined(words))
    while pending:
        if not (match := _FLAG.fullmatch(word := pending.popleft())):
            kept.append(word)
            continue
        flag, value = match[1].replace("_", "-"), match[3]
        if (rule := RULES.get(flag)) is None:
            kept.append(flag if value is None else f"{flag}={value}")
            if flag not in own:
                problems.append(_unknown(flag, own))
            continue
        kept.append(_GAP)
        try:
            if rule.takes_value and value is None:
                if not pending or _FLAG.fullmatch(pending[0]):
                    raise UserError("needs a value")
                value = pending.popleft()
            ours = rule.read(value or "")
            if value is not None and not rule.takes_value:
                raise UserError("takes no value")
            translation.typed.append(_Typed(flag, value or "", ours))
        except UserError as error:
            problems.append(f"{flag} {error}")
    if problems:
        raise UserError(". ".join(dict.fromkeys(problems)))
    return [word for each in translation.typed for word in each.ours] + kept, translation


def _with_json_joined(words: Sequence[str]) -> list[str]:
    """vLLM also takes an object a key at a time, as in `--speculative-config.method ngram`."""
    objects: dict[str, dict[str, Any]] = {}
    others = []
    pending = iter(words)
    for word in pending:
        if not ((match := _FLAG.fullmatch(word)) and match[2]):
            others.append(word)
            continue
        others.append(_GAP)
        value = next(pending, "") if match[3] is None else match[3]
        with suppress(ValueError):
            value = json.loads(value)
        objects.setdefault(match[1].replace("_", "-"), {})[match[2][1:]] = value
    return others + [f"{flag}={json.dumps(keys)}" for flag, keys in objects.items()]


def _unknown(flag: str, own: Collection[str]) -> str:
    if close := difflib.get_close_matches(flag, own, n=1, cutoff=0.85):
        return f"{flag} is not a flag here; did you mean {close[0]}?"
    return f"{flag} is not a flag here, and has no counterpart (see --help)"

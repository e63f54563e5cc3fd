"""How each family writes a tool call. Parsers, histories and grammars all go by this table."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Marker:
    """A control token. The same characters spelled in ordinary tokens are only text."""

    name: str


class Slot(Enum):
    NAME = "the tool's name"
    INDEX = "the count of earlier calls in the conversation"
    ARGUMENTS = "a JSON object"


Part = Marker | Slot | str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer is its text and then, if it has calls, the section that holds them."""

    family: str
    call: tuple[Part, ...]  # one call, exactly as the family's template prints it
    section: tuple[Marker, Marker] | None = None  # around all the calls of a turn
    separator: str = ""  # before a call that follows text or another call
    # Where the name and the arguments are one JSON object, the key of the arguments.
    arguments_key: str | None = None
    # For a call with no markers of its own: those that the model may put before and after it.
    optional_markers: tuple[Marker, Marker] | None = None
    whole_turn: bool = False  # whether a turn is one call or text, and never more
    # Whether a call may open before `</think>`, and ends the thought. If not, a call in an open
    # thought is only a draft, and is part of the reasoning.
    call_ends_thought: bool = False
    typescript: bool = False  # whether tools are declared in TypeScript

    @property
    def delimiters(self) -> tuple[Marker, Marker]:
        """The markers that begin and end a call."""
        first, *_, last = self.optional_markers or self.call
        assert isinstance(first, Marker) and isinstance(last, Marker)
        return first, last

    @property
    def markers(self) -> set[Marker]:
        parts = (*self.call, *(self.section or ()), *self.delimiters)
        return {part for part in parts if isinstance(part, Marker)}

    @property
    def has_ids(self) -> bool:
        """Whether the prompt ties a result to its call by an id, and not by its place."""
        return Slot.INDEX in self.call

    def call_id(self, name: str, index: int) -> str | None:
        """The id that the model gave this call, or None if the family's calls have none."""
        if not self.has_ids:
            return None
        return _fill(self.call[1 : self.call.index(Slot.INDEX) + 1], name, index, "")

    def write(self, name: str, index: int, arguments: str) -> str:
        return _fill(self.call, name, index, arguments)


KIMI = CallFormat(
    family="Kimi",
    call=(
        Marker("<|tool_call_begin|>"),
        *("functions.", Slot.NAME, ":", Slot.INDEX),
        Marker("<|tool_call_argument_begin|>"),
        Slot.ARGUMENTS,
        Marker("<|tool_call_end|>"),
    ),
    section=(Marker("<|tool_calls_section_begin|>"), Marker("<|tool_calls_section_end|>")),
    call_ends_thought=True,
    typescript=True,
)
QWEN3 = CallFormat(
    family="Qwen3",
    call=(
        Marker("<tool_call>"),
        *('\n{"name": "', Slot.NAME, '", "arguments": ', Slot.ARGUMENTS, "}\n"),
        Marker("</tool_call>"),
    ),
    separator="\n",
    arguments_key="arguments",
)
LLAMA3 = CallFormat(
    family="Llama 3.1",
    call=('{"name": "', Slot.NAME, '", "parameters": ', Slot.ARGUMENTS, "}"),
    arguments_key="parameters",
    optional_markers=(Marker("<|python_tag|>"), Marker("<|eom_id|>")),
    whole_turn=True,
)
FORMATS = KIMI, QWEN3, LLAMA3


def formats_for(control_names: Container[str]) -> list[CallFormat]:
    """The formats that a vocabulary has the markers for."""
    return [each for each in FORMATS if all(m.name in control_names for m in each.markers)]


def _fill(parts: Iterable[Part], name: str, index: int, arguments: str) -> str:
    slots = {Slot.NAME: name, Slot.INDEX: str(index), Slot.ARGUMENTS: arguments}

    def spell(part: Part) -> str:
        if isinstance(part, Slot):
            return slots[part]
        return part.name if isinstance(part, Marker) else part

    return "".join(map(spell, parts))

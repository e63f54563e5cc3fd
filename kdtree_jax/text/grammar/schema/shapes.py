"""What is left of a schema once its unions, intersections and references are multiplied out.

A shape is of one JSON type. The values inside an array or an object are named, and not copied in,
so a recursive schema has a finite number of shapes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kdtree_jax.text.grammar.schema.document import Node

type Value = tuple[Node, ...]  # the subschemas that one value must fit, all at once
Scalar = str | int | float | bool | None


@dataclass(frozen=True)
class Constants:
    kind: str  # "null", "boolean", "number" or "string"
    values: tuple[Scalar, ...]


@dataclass(frozen=True)
class Text:
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()
    barred_patterns: tuple[str, ...] = ()
    barred_texts: tuple[str, ...] = ()
    kind = "string"


@dataclass(frozen=True)
class Number:
    """Both bounds are included."""

    low: Decimal | None
    high: Decimal | None
    whole: bool
    step: Decimal | None  # of which it is a multiple
    kind = "number"


@dataclass(frozen=True, eq=False)
class Array:
    first_items: tuple[Value, ...]
    later_items: Value
    fewest: int
    most: int | None
    kind = "array"

    def item(self, index: int) -> Value:
        return self.first_items[index] if index < len(self.first_items) else self.later_items


@dataclass(frozen=True, eq=False)
class Object:
    properties: Mapping[str, Value]  # the required ones are among them
    required: frozenset[str]
    others: tuple[tuple[Text, Value], ...]  # for the keys that are not in `properties`
    fewest: int
    most: int | None
    kind = "object"


Shape = Constants | Text | Number | Array | Object


def kind_of(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
    return "array" if isinstance(value, list) else "object"


def values_inside(shape: Shape) -> list[Value]:
    if isinstance(shape, Array):
        return [*shape.first_items, shape.later_items]
    if isinstance(shape, Object):
        return [*shape.properties.values(), *(value for _, value in shape.others)]
    return []

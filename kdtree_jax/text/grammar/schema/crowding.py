"""Finds the places where the parser would have to weigh too many alternatives at once.

Its time for a mask grows with the square of their number, and faster where unions nest.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from kdtree_jax.text.grammar.limits import MAX_ALTERNATIVES, MAX_NESTED_PAIRS, MAX_PROPERTIES
from kdtree_jax.text.grammar.schema.shapes import Constants, Object, Shape, Value, values_inside


def too_wide(shapes: Sequence[Shape]) -> tuple[str, str] | None:
    """For the shapes of one value: the keyword to blame, and the reason."""
    if (count := _rivals(shapes)) > MAX_ALTERNATIVES:
        return "anyOf", f"it has {count:,} options of one type, and the limit is {MAX_ALTERNATIVES}"
    count = sum(len(shape.properties) for shape in shapes if isinstance(shape, Object))
    if count > MAX_PROPERTIES:
        return "properties", f"there are {count:,}, and the limit is {MAX_PROPERTIES:,}"
    return None


def too_tangled(shapes: Mapping[Value, Sequence[Shape]]) -> list[Value]:
    """The unions to give up, so that few pairs of an outer and an inner option remain."""
    undecided = [shape for some in shapes.values() if _rivals(some) > 1 for shape in some]
    seen: set[Shape] = set()
    parents = Counter[Value]()
    for shape in undecided:  # what is inside an undecided option is undecided too
        if shape not in seen:
            seen.add(shape)
            for value in dict.fromkeys(values_inside(shape)):
                parents[value] += 1
                undecided += shapes[value] if parents[value] == 1 else ()
    widths = {value: _rivals(shapes[value]) for value in parents}
    pairs = Counter({value: parents[value] * width for value, width in widths.items() if width > 1})
    excess = pairs.total() - MAX_NESTED_PAIRS
    unions = []
    for value, count in pairs.most_common():
        if excess > 0:
            unions.append(value)
            excess -= count
    return unions


def _rivals(shapes: Sequence[Shape]) -> int:
    """The most shapes of one type. Constants do not count, since they share one lexeme."""
    kinds = Counter(shape.kind for shape in shapes if not isinstance(shape, Constants))
    return max(kinds.values(), default=0)

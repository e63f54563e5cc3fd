"""Finds the shapes of every value in a schema, and drops those that nothing can fit.

A grammar with such a shape would lead the model into a place where no token can follow.
"""

from dataclasses import replace
from itertools import combinations
from typing import Any

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar.limits import MAX_NESTED_PAIRS
from kdtree_jax.text.grammar.schema.branches import KINDS, Branch, Branches, value_of
from kdtree_jax.text.grammar.schema.containers import array_shape, object_shape
from kdtree_jax.text.grammar.schema.crowding import too_tangled, too_wide
from kdtree_jax.text.grammar.schema.document import Document
from kdtree_jax.text.grammar.schema.keywords import UNSUPPORTED
from kdtree_jax.text.grammar.schema.overlap import may_overlap
from kdtree_jax.text.grammar.schema.scalars import scalar_shape
from kdtree_jax.text.grammar.schema.shapes import Array, Object, Shape, Value, values_inside

ANYTHING: Value = ()


class Values:
    def __init__(self, document: Document, schema: Any, *, kind: str | None = None) -> None:
        """With a `kind`, the root must be of that JSON type."""
        self._document = document
        self._branches = Branches(document)
        self._merged: dict[tuple[Value, str], Shape | None] = {}
        self._shapes: dict[Value, list[Shape]] = {}  # parents come before their children
        self._possible: set[Value] = set()
        self._kind = kind
        kinds = document.node({"type": kind}, "#")
        self.root = value_of([document.node(schema, "#"), kinds])
        self._find_shapes()
        self._find_possible()
        if not document.strict:
            self._loosen_contradictions()
        elif self.root not in self._possible:
            raise UserError(f"{document.label} cannot be enforced: {self._contradiction()}")
        else:
            self._check_each_one_of()

    def is_possible(self, value: Value) -> bool:
        return value in self._possible

    def shapes(self, value: Value) -> list[Shape]:
        """Those that some JSON value fits."""
        return list(filter(self._can_be_met, self._shapes[value]))

    def _find_shapes(self) -> None:
        waiting = [self.root]
        for value in waiting:
            if value not in self._shapes:
                self._shapes[value] = self._shapes_of(value, KINDS)
                if blame := too_wide(self._shapes[value]):
                    self._keep_only_types(value, *blame)
                waiting += (x for shape in self._shapes[value] for x in values_inside(shape))
        for value in too_tangled(self._shapes):
            reason = f"unions inside unions make more than {MAX_NESTED_PAIRS:,} pairs of options"
            self._keep_only_types(value, "anyOf", reason)

    def _shapes_of(self, value: Value, kinds: tuple[str, ...]) -> list[Shape]:
        branches = self._branches.of_value(value)
        merged = (self._shape(branch, kind) for branch in branches for kind in kinds)
        return list(dict.fromkeys(shape for shape in merged if shape is not None))

    def _shape(self, branch: Branch, kind: str) -> Shape | None:
        if kind not in branch.kinds:
            return None
        if (branch.nodes, kind) not in self._merged:
            self._merged[branch.nodes, kind] = self._merge(branch.nodes, kind)
        return self._merged[branch.nodes, kind]

    def _merge(self, nodes: Value, kind: str) -> Shape | None:
        document = self._document
        for node in nodes:
            for keyword in [x for x in node.keywords if UNSUPPORTED.get(x, "") in (None, kind)]:
                document.give_up(node.path, keyword, "it is not supported")
                del node.keywords[keyword]
        if kind == "array":
            return array_shape(document, nodes)
        if kind == "object":
            return object_shape(document, nodes, lambda keys: self._shapes_of(keys, ("string",)))
        return scalar_shape(document, nodes, kind)

    def _keep_only_types(self, value: Value, keyword: str, reason: str) -> None:
        self._document.give_up(value[0].path, keyword, reason)
        self._shapes[value] = self._anything(tuple({x.kind: None for x in self._shapes[value]}))

    def _anything(self, kinds: tuple[str, ...]) -> list[Shape]:
        self._shapes.setdefault(ANYTHING, self._shapes_of(ANYTHING, KINDS))
        return self._shapes_of(ANYTHING, kinds)

    def _find_possible(self) -> None:
        """A value is possible if one of its shapes needs only values that are."""
        known = -1
        while known < len(self._possible):
            known = len(self._possible)
            for value, shapes in reversed(self._shapes.items()):
                if value not in self._possible and any(map(self._can_be_met, shapes)):
                    self._possible.add(value)

    def _can_be_met(self, shape: Shape) -> bool:
        if not isinstance(shape, Array | Object):
            return True
        if shape.most is not None and shape.fewest > shape.most:
            return False
        if isinstance(shape, Array):
            needed = range(min(shape.fewest, len(shape.first_items) + 1))
            return all(shape.item(index) in self._possible for index in needed)
        keys = {key for key, value in shape.properties.items() if value in self._possible}
        is_open = any(value in self._possible for _, value in shape.others)
        has_room = shape.most is None or len(shape.required) <= shape.most
        return shape.required <= keys and has_room and (is_open or len(keys) >= shape.fewest)

    def _loosen_contradictions(self) -> None:
        """A subschema that contradicts itself is a slip, and must not cost its tool an argument.

        Two subschemas that contradict each other, as in a union, are taken to be meant so.
        """
        for value in reversed(list(self._shapes)):
            is_slip = len(value) == 1 and self._branches.of_value(value)
            if value not in self._possible and (is_slip or value == self.root):
                self._document.give_up(value[-1].path, "a subschema", "no value fits it")
                self._shapes[value] = self._loosened(value)
                self._find_possible()

    def _loosened(self, value: Value) -> list[Shape]:
        shapes: list[Shape] = []
        for shape in self._shapes[value]:
            if isinstance(shape, Array):
                shapes.append(replace(shape, fewest=0, most=None))
            elif isinstance(shape, Object):
                required = (x for x in shape.required if shape.properties[x] in self._possible)
                shapes.append(replace(shape, required=frozenset(required), fewest=0, most=None))
        kinds = (self._kind,) if value == self.root and self._kind else KINDS
        return shapes or self._anything(kinds)

    def _contradiction(self) -> str:
        """Follows what the root needs, down to the subschema that is to blame."""
        trail = [self.root]
        for value in trail:
            for shape in self._shapes[value][:1]:
                needed = values_inside(shape)
                if isinstance(shape, Object):
                    needed = [x for key, x in shape.properties.items() if key in shape.required]
                blamed = (x for x in needed if x not in self._possible and x not in trail)
                trail += [x for x in blamed if self._branches.of_value(x)][:1]
        keywords = dict.fromkeys(keyword for node in trail[-1] for keyword in node.keywords)
        return f"no value fits {', '.join(keywords)} at {trail[-1][-1].path}"

    def _check_each_one_of(self) -> None:
        """A grammar can only say "any of", which is the same if no value fits two options."""
        for value in self._shapes:
            branches = [branch for branch in self._branches.of_value(value) if branch.choices]
            for kind in KINDS if branches else ():
                shaped = ((dict(x.choices), self._shape(x, kind)) for x in branches)
                live = [(choices, x) for choices, x in shaped if x and self._can_be_met(x)]
                for (choices, shape), (other_choices, other) in combinations(live, 2):
                    split = [
                        x for x, option in choices.items() if other_choices.get(x, option) != option
                    ]
                    if split and may_overlap(shape, other, self.shapes):
                        reason = "a value may fit two of its options; use anyOf"
                        self._document.give_up(split[0].path, "oneOf", reason)

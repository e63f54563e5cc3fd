"""Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf` and `nullable`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kdtree_jax.text.grammar.limits import MAX_BRANCHES
from kdtree_jax.text.grammar.schema.document import Document, Node
from kdtree_jax.text.grammar.schema.shapes import Value, kind_of

KINDS = "null", "boolean", "number", "string", "array", "object"
_NULL = {"type": "null"}
_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf", "nullable"})


class Branch(NamedTuple):
    """One way to fit a schema: meet the keywords of all these nodes, other than those above."""

    nodes: Value = ()
    kinds: frozenset[str] = frozenset(KINDS)
    choices: tuple[tuple[Node, int], ...] = ()  # the option that it takes in each oneOf


class Branches:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[Node, list[Branch]] = {}
        self._open: set[Node] = set()

    def of_value(self, value: Value) -> list[Branch]:
        branches = [Branch()]
        for node in value:
            branches = self._product(branches, self._of_node(node), node, "allOf")
        return branches

    def _of_node(self, node: Node) -> list[Branch]:
        if node in self._open:
            self._document.give_up(node.path, "$ref", "it leads back to itself")
            return [Branch()]
        if node not in self._known:
            self._open.add(node)
            self._known[node] = self._multiply_out(node)
            self._open.remove(node)
        return self._known[node]

    def _multiply_out(self, node: Node) -> list[Branch]:
        document, keywords = self._document, node.keywords
        types = keywords.get("type", KINDS)
        kinds = frozenset("number" if name == "integer" else name for name in types)
        branches = [Branch((node,) if keywords.keys() - _COMBINING else (), kinds)]
        if "$ref" in keywords:
            branches = self._product(branches, self._of_node(document.target(node)), node, "$ref")
        for index in range(len(keywords.get("allOf", ()))):
            factor = self._of_node(document.child(node, "allOf", index))
            branches = self._product(branches, factor, node, "allOf")
        for keyword in "anyOf", "oneOf":
            if keyword in keywords:
                branches = self._product(branches, self._options(node, keyword), node, keyword)
        for keyword in "enum", "const":
            if keyword in keywords:
                branches = self._product(branches, self._constants(node, keyword), node, keyword)
        if "nullable" in keywords:
            branches = branches + self._of_node(document.node(_NULL, node.path))
        return branches

    def _options(self, node: Node, keyword: str) -> list[Branch]:
        options = []
        for index in range(len(node.keywords[keyword])):
            choice = ((node, index),) if keyword == "oneOf" else ()
            for branch in self._of_node(self._document.child(node, keyword, index)):
                options.append(branch._replace(choices=branch.choices + choice))
        return options

    def _constants(self, node: Node, keyword: str) -> list[Branch]:
        """Each array or object becomes a schema, so that its keys too may come in any order."""
        constants = node.keywords["enum"] if keyword == "enum" else [node.keywords["const"]]
        options = [Branch(kinds=frozenset(KINDS) - {"array", "object"})]
        for constant in constants:
            if kind_of(constant) in ("array", "object"):
                options += self._of_node(self._document.node(_schema_of(constant), node.path))
        return options

    def _product(
        self, left: list[Branch], right: list[Branch], node: Node, keyword: str
    ) -> list[Branch]:
        product: dict[Branch, None] = {}
        for first in left:
            for second in right:
                if kinds := first.kinds & second.kinds:
                    nodes = value_of([*first.nodes, *second.nodes])
                    product[Branch(nodes, kinds, first.choices + second.choices)] = None
            if len(product) > MAX_BRANCHES:
                reason = f"it multiplies out to more than {MAX_BRANCHES:,} alternatives"
                self._document.give_up(node.path, keyword, reason)
                return left
        return list(product)


def value_of(nodes: Iterable[Node]) -> Value:
    return tuple(sorted({node for node in nodes if node.keywords}, key=lambda node: node.index))


def _schema_of(constant: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    return {
        "type": "object",
        "properties": {name: {"const": item} for name, item in constant.items()},
        "required": list(constant),
        "additionalProperties": False,
    }

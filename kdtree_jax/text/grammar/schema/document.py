"""One schema's subschemas and references, and what to do about a spot that cannot be enforced."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from kdtree_jax.errors import UserError, quote
from kdtree_jax.text.grammar.schema.keywords import Keywords, checked_keywords

_DEFAULT_ADDRESS = "file:///schema"  # only a base for relative addresses; nothing is ever opened
_DATA = "const", "enum", "default", "examples"
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"


@dataclass(eq=False)
class Node:
    """A subschema."""

    index: int  # gives nodes an order that is the same in every process
    path: str
    keywords: Keywords  # checked, but the subschemas in them are still raw


class Document:
    """Subschemas are checked as they are reached, so an unused definition does no harm."""

    def __init__(self, schema: Any, label: str, *, strict: bool) -> None:
        self.label = label
        self.strict = strict
        self.left_out: set[str] = set()  # keywords
        self._schema = schema
        self._nodes: dict[tuple[str, int], Node] = {}
        self._raw: dict[Node, Any] = {}  # also keeps each id() in use

    def give_up(self, path: str, keyword: str, reason: str) -> None:
        """Refuses a strict schema. Otherwise the caller goes on without that keyword."""
        if self.strict:
            raise UserError(f"{self.label} cannot be enforced: {keyword} at {path}: {reason}")
        self.left_out.add(keyword)

    def node(self, schema: Any, path: str) -> Node:
        key = "" if isinstance(schema, dict | bool) else path, id(schema)
        if key not in self._nodes:
            node = Node(len(self._nodes), path, self._keywords(schema, path))
            self._nodes[key] = node
            self._raw[node] = schema
        return self._nodes[key]

    def child(self, node: Node, keyword: str, key: str | int | None = None) -> Node:
        """The subschema under a keyword, or under one of its keys."""
        if key is None:
            return self.node(node.keywords.get(keyword, True), f"{node.path}/{keyword}")
        return self.node(node.keywords[keyword][key], f"{node.path}/{keyword}/{key}")

    def target(self, node: Node) -> Node:
        """What its `$ref` points at."""
        reference = node.keywords["$ref"]
        by_address, addresses = self._index
        # A schema that was pasted into another often keeps its $id, and refers to the new root.
        for base in addresses.get(id(self._raw[node]), _DEFAULT_ADDRESS), _DEFAULT_ADDRESS:
            try:
                address, fragment = urldefrag(_joined(base, reference))
                if fragment and not fragment.startswith("/"):
                    schema = by_address[f"{address}#{fragment}"]
                else:
                    schema = _follow(by_address[address], unquote(fragment))
            except (LookupError, TypeError, ValueError):
                continue
            return self.node(schema, reference)
        self.give_up(node.path, "$ref", f"{quote(reference)} is not in this schema")
        return self.node(True, node.path)

    def _keywords(self, schema: Any, path: str) -> Keywords:
        if isinstance(schema, dict):
            return checked_keywords(schema, partial(self.give_up, path))
        if schema is False:
            return {"anyOf": []}
        if schema is not True and schema != []:  # PHP writes an empty object as []
            self.give_up(path, "a subschema", f"it must be an object, got {quote(schema)}")
        return {}

    @cached_property
    def _index(self) -> tuple[dict[str, Any], dict[int, str]]:
        """The subschemas that have an address, and the address that each subschema is under."""
        by_address = {_DEFAULT_ADDRESS: self._schema}
        addresses = {}
        waiting = [(self._schema, _DEFAULT_ADDRESS)]
        while waiting:
            schema, address = waiting.pop()
            if isinstance(schema, dict):
                if isinstance(name := schema.get("$id", schema.get("id")), str):
                    by_address.setdefault(_joined(address, name).removesuffix("#"), schema)
                    address = _joined(address, name).partition("#")[0]
                if isinstance(anchor := schema.get("$anchor"), str):
                    by_address.setdefault(f"{address}#{anchor}", schema)
                addresses[id(schema)] = address
            waiting += ((each, address) for each in _inside(schema))
        return by_address, addresses


def _inside(schema: Any) -> Iterator[Any]:
    if isinstance(schema, list):
        yield from schema
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from value.values()
            elif keyword not in _DATA:
                yield value


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would lose a base such as urn:example
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:  # many an $id is no URI
        return reference


def _follow(schema: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        schema = schema[int(name) if isinstance(schema, list) else name]
    return schema

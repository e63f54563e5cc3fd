"""Merges the keywords of a branch's nodes into the shape of an array or an object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kdtree_jax.errors import is_unicode
from kdtree_jax.text.grammar.limits import MAX_KEY_PATTERNS
from kdtree_jax.text.grammar.schema.branches import value_of
from kdtree_jax.text.grammar.schema.document import Document, Node
from kdtree_jax.text.grammar.schema.keywords import leave_out
from kdtree_jax.text.grammar.schema.scalars import each
from kdtree_jax.text.grammar.schema.shapes import Array, Constants, Object, Shape, Text, Value
from kdtree_jax.text.grammar.schema.strings import TooComplexError, fits, is_possible


def array_shape(document: Document, nodes: Value) -> Array:
    def item(node: Node, index: int) -> Node:
        if index < len(node.keywords.get("prefixItems", ())):
            return document.child(node, "prefixItems", index)
        return document.child(node, "items")

    listed = max(map(len, each(nodes, "prefixItems")), default=0)
    *first, later = (value_of(item(node, i) for node in nodes) for i in range(listed + 1))
    return Array(tuple(first), later, *_counts(nodes, "minItems", "maxItems"))


def object_shape(
    document: Document, nodes: Value, string_shapes: Callable[[Value], Sequence[Shape]]
) -> Object:
    """`string_shapes` gives the strings that fit a value."""
    names = string_shapes(value_of(document.child(node, "propertyNames") for node in nodes))
    try:
        return _object_shape(document, nodes, names)
    except TooComplexError as error:
        keyword = "patternProperties" if each(nodes, "patternProperties") else "propertyNames"
        document.give_up(nodes[0].path, keyword, str(error))
    for node in nodes:
        if "patternProperties" in node.keywords:
            leave_out(node.keywords, "patternProperties")
    return _object_shape(document, nodes, [Text()])


def _object_shape(document: Document, nodes: Value, names: Sequence[Shape]) -> Object:
    patterns = list(dict.fromkeys(p for by_key in each(nodes, "patternProperties") for p in by_key))
    if len(patterns) > MAX_KEY_PATTERNS:
        raise TooComplexError(f"it has more than {MAX_KEY_PATTERNS} patterns")
    listed = [str(name) for shape in names if isinstance(shape, Constants) for name in shape.values]
    free_names = [shape for shape in names if isinstance(shape, Text)]
    required = [name for some in each(nodes, "required") for name in some]
    declared = [name for some in each(nodes, "properties") for name in some]
    keys = tuple(dict.fromkeys([*declared, *required, *listed]))

    def value(key: str | None, matched: Sequence[str]) -> Value:
        return value_of(x for node in nodes for x in _schemas_for(document, node, key, matched))

    properties = {}
    is_listed = set(listed).__contains__
    nothing = (document.node(False, "#"),)
    for key in keys:
        allowed = is_unicode(key) and (is_listed(key) or any(fits(x, key) for x in free_names))
        matched = [each for each in patterns if allowed and fits(Text(patterns=(each,)), key)]
        properties[key] = value(key, matched) if allowed else nothing
    others = tuple(
        (text, value(None, text.patterns[len(name.patterns) :]))
        for name in free_names
        for text in _split(replace(name, barred_texts=keys), patterns)
    )
    counts = _counts(nodes, "minProperties", "maxProperties")
    return Object(properties, frozenset(required), others, *counts)


def _schemas_for(
    document: Document, node: Node, key: str | None, matched: Sequence[str]
) -> Iterator[Node]:
    """What one node asks of the value of a key that matches these patterns."""
    own = [each for each in matched if each in node.keywords.get("patternProperties", ())]
    yield from (document.child(node, "patternProperties", pattern) for pattern in own)
    if key in node.keywords.get("properties", ()):
        yield document.child(node, "properties", key)
    elif not own:
        yield document.child(node, "additionalProperties")


def _split(keys: Text, patterns: Sequence[str]) -> list[Text]:
    """Divides keys into classes, by the patterns that they match."""
    if not patterns and not keys.patterns and keys.max_length is None:
        return [keys]  # no list of barred keys can use these up
    classes = [keys] if is_possible(keys) else []
    for pattern in patterns:
        matching = [replace(x, patterns=(*x.patterns, pattern)) for x in classes]
        others = [replace(x, barred_patterns=(*x.barred_patterns, pattern)) for x in classes]
        classes = list(filter(is_possible, matching + others))
        if len(classes) > 2 * MAX_KEY_PATTERNS:
            raise TooComplexError("its patterns overlap in too many ways")
    return classes


def _counts(nodes: Value, fewest: str, most: str) -> tuple[int, int | None]:
    return max(each(nodes, fewest), default=0), min(each(nodes, most), default=None)

"""Random schemas, values that are likely to fit them, and random spellings of a value."""

import json
from fractions import Fraction

import jsonschema

KEYS = "a", "ab", "b", "x-1", "é/"
TEXTS = "", "a", "ab", "b1", "abc", "é", 'a"\\\n', "😀/", "x-1", "\x7f"
NUMBERS = 0, 1, 2, -1, 6, 10, 99, 100, -25, 0.5, -0.25, 2.5, 99.5, 1e-7, 1.5e-12, 12345.678
PATTERNS = "^a", "b", r"^[a-c]+$", "[0-9]$", "^(é|x-)", "^[^a]*$", "^(?!ab)"


def random_schema(rng, depth=3):
    """Its references are to the root and to two definitions."""
    definitions = {name: _subschema(rng, depth - 1, guarded=False) for name in "pq"}
    return {"$defs": definitions, **_subschema(rng, depth, guarded=False, container=True)}


def _subschema(rng, depth, *, guarded=True, container=False):
    """Only a `guarded` one, which is inside an array or an object, may refer to another."""

    def inner():
        return rng.choice([True, False]) if rng.random() < 0.1 else _subschema(rng, depth - 1)

    def some(**makers):
        return {keyword: make() for keyword, make in makers.items() if rng.random() < 0.3}

    def small():
        return rng.randrange(4)

    def number():
        return rng.choice(NUMBERS)

    def keys():
        return rng.sample(KEYS, rng.randrange(4))

    leaves = ["string", "number", "integer", "enum", "types", *["$ref"] * guarded]
    nested = ["object", "object", "object", "array", "anyOf", "allOf", "oneOf"]
    match kind := rng.choice(nested if container else leaves + nested * (depth > 0)):
        case "string":
            schema = some(minLength=small, maxLength=small, pattern=lambda: rng.choice(PATTERNS))
        case "number" | "integer":
            schema = some(minimum=number, maximum=number, exclusiveMinimum=number)
            schema |= some(exclusiveMaximum=number)
            if kind == "integer":
                schema |= some(multipleOf=lambda: rng.choice([2, 3, 0.5]))
        case "enum":
            return {"enum": [_any_value(rng, 2) for _ in range(3)]} | some(maxLength=small)
        case "types":
            return {"type": rng.sample(["null", "boolean", "string", "integer", "object"], 2)}
        case "$ref":
            return {"$ref": rng.choice(["#", "#/$defs/p", "#/$defs/q"])} | some(required=keys)
        case "array":
            schema = {"items": inner()} | some(minItems=small, maxItems=small)
            schema |= some(prefixItems=lambda: [inner(), inner()])
        case "object":
            schema = {"properties": {key: inner() for key in keys()}}
            schema["required"] = [key for key in schema["properties"] if rng.random() < 0.5]
            schema |= some(additionalProperties=inner) | some(additionalProperties=lambda: False)
            if rng.random() < 0.4:
                schema |= some(
                    minProperties=small,
                    maxProperties=small,
                    required=keys,
                    patternProperties=lambda: {p: inner() for p in rng.sample(PATTERNS, 2)},
                    propertyNames=lambda: rng.choice([{"enum": keys()}, {"pattern": "^[ab]"}]),
                )
        case _:
            options = [_subschema(rng, depth - 1, guarded=guarded) for _ in range(2)]
            return {kind: options} | some(required=keys)
    return {"type": kind, **schema}


def likely_value(rng, schema, root, depth=4):
    if not isinstance(schema, dict) or not depth or rng.random() < 0.05:
        return _any_value(rng, 1)

    def under(subschema):
        return likely_value(rng, subschema, root, depth - 1)

    if "$ref" in schema:
        return under(root if schema["$ref"] == "#" else root["$defs"][schema["$ref"][-1]])
    if options := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return likely_value(rng, rng.choice(options), root, depth)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "string":
            return rng.choice(TEXTS)
        case "number" | "integer":
            return rng.choice(NUMBERS)
        case "array":
            items = [*schema.get("prefixItems", []), *[schema["items"]] * 3]
            return [under(item) for item in items[: rng.randrange(4)]]
        case "object":
            known = schema["properties"]
            keys = [*schema["required"], *(key for key in known if rng.random() < 0.6)]
            keys += rng.sample(KEYS, rng.choice([0, 0, 1, 2]))
            return {key: under(known.get(key, schema.get("additionalProperties"))) for key in keys}
    return _any_value(rng, 1)


def _any_value(rng, depth):
    match rng.randrange(5 if depth else 3):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return rng.choice(TEXTS)
        case 2:
            return rng.choice(NUMBERS)
        case 3:
            return [_any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: _any_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}


def random_spelling(rng, value):
    """With its keys in a random order, and random white space and escapes."""
    space = rng.choice(["", " ", "\n  "])
    if isinstance(value, dict):
        members = [
            f"{random_spelling(rng, key)}:{space}{random_spelling(rng, item)}"
            for key, item in rng.sample(list(value.items()), len(value))
        ]
        return "{" + space + f",{space}".join(members) + (space if members else "") + "}"
    if isinstance(value, list):
        return "[" + f",{space}".join(random_spelling(rng, item) for item in value) + "]"
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return text.replace("/", rng.choice(["/", r"\/", r"\u002F"]))


def _multiple_of(validator, step, value, schema):
    """Exact, where the package's own rounds a long integer. Only integers get a `multipleOf`."""
    if validator.is_type(value, "integer") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is no multiple of {step}")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)

"""Seeded comparisons of our grammars with the `jsonschema` package, `re` and `decimal`."""

import json
import random
import re
from collections import Counter
from decimal import Decimal

from kdtree_jax.errors import UserError
from tests.support.json_grammars import JsonGrammar
from tests.support.random_schemas import Validator, likely_value, random_schema, random_spelling


class RepeatedKeyError(Exception):
    """Keys that a schema does not list may repeat, and `minProperties` counts each time."""


def without_repeats(members):
    if len(dict(members)) < len(members):
        raise RepeatedKeyError
    return dict(members)


def check_schema(seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    fits = Validator(schema).is_valid
    values = [likely_value(rng, schema, schema) for _ in range(25)]
    try:
        grammar = JsonGrammar(schema)
    except UserError as error:
        assert "oneOf at" in str(error) or not any(map(fits, values)), (seed, error)
        loose = JsonGrammar(schema, strict=False)
        assert all(loose.accepts(value) for value in values if fits(value)), seed
        return Counter(refused=1)
    seen = Counter()
    for value in values:
        seen["valid" if fits(value) else "invalid"] += 1
        for text in {random_spelling(rng, value) for _ in range(3)}:
            assert grammar.accepts_text(text) == fits(value), (seed, text)
    for text in filter(None, (grammar.babble(rng) for _ in range(3))):
        try:
            value = json.loads(text, object_pairs_hook=without_repeats)
        except RepeatedKeyError:
            continue
        assert fits(value), (seed, text)
        seen["written"] += 1
    return seen


def test_a_value_is_accepted_in_any_order_of_keys_exactly_if_it_is_valid():
    seen = sum(map(check_schema, range(100)), Counter())
    assert min(seen["valid"], seen["invalid"]) > 500 and seen["written"] > 100 > seen["refused"]


def test_a_bounded_number_is_accepted_in_any_notation_exactly_if_it_is_in_range():
    rng = random.Random(0)

    def number():
        digits = rng.choice([0, 1, 5, 9, 10, 15, 99, 101, 125, 999])
        return Decimal(rng.choice([1, 1, -1]) * digits).scaleb(rng.randrange(-4, 3)).normalize()

    for _ in range(40):
        low, high = sorted([number(), number()])
        bounds = dict(rng.sample([("minimum", low), ("maximum", high)], rng.choice([1, 2, 2])))
        grammar = JsonGrammar({"type": "number"} | {key: float(x) for key, x in bounds.items()})
        for value in low, high, *(number() for _ in range(20)):
            shift = rng.randrange(-2, 3) + value.adjusted()
            shifted = f"{value.scaleb(-shift):f}{rng.choice('eE')}{shift:+03}"
            in_range = bounds.get("minimum", value) <= value <= bounds.get("maximum", value)
            for text in f"{value:f}", f"{value:e}", *[shifted] * bool(value):
                assert grammar.accepts_text(text) == in_range, (bounds, text)


def test_a_pattern_accepts_a_string_in_any_escapes_exactly_if_it_matches():
    rng = random.Random(0)
    alphabet = 'ab1 /"\\\té😀'
    atoms = *"ab1 /é😀.", r"\d", r"\W", r"\s", r"\\", "[a-é]", '[^a"]', r"[\d\t/-]", "[😀-🙏]"

    def sequence(depth):
        def item():
            if depth and rng.random() < 0.3:
                return f"({sequence(depth - 1)}|{sequence(depth - 1)})"
            return rng.choice(atoms)

        counts = "", "", "", "*", "+", "?", "{2}", "{1,2}?"
        return "".join(item() + rng.choice(counts) for _ in range(rng.randrange(1, 3)))

    def escaped(character):
        pairs = character.encode("utf-16-be").hex(" ", 2).split()
        in_hex = "".join(rf"\u{rng.choice([pair, pair.upper()])}" for pair in pairs)
        return rng.choice([in_hex, json.dumps(character, ensure_ascii=False)[1:-1]])

    matches = 0
    for _ in range(60):
        start = rng.choice(["", "^", "^", f"^(?!{sequence(0)})", "(^|a)", f"(?={sequence(0)})"])
        pattern = start + sequence(2) + rng.choice(["", "$", "(b|$)"])
        grammar = JsonGrammar({"type": ["string", "null"], "pattern": pattern})
        for _ in range(30):
            text = "".join(rng.choices(alphabet, k=rng.randrange(4)))
            expected = bool(re.search(pattern, text, re.ASCII))
            assert grammar.accepts_text(f'"{"".join(map(escaped, text))}"') == expected, pattern
            matches += expected
    assert matches > 200

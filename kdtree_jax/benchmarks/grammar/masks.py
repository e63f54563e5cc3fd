"""CPU time for the masks of a draft tree. It loads no model."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdtree_jax.benchmarks.grammar.records import record_schema
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.loading.locate import load_tokenizer
from kdtree_jax.text.grammar.build import build_grammar
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.matcher import Matcher

_PARENTS = [-1, 0, 1, 2, 0, 1, 4, 0]  # a tree of 7 drafts
_ITEMS = {
    "strings": record_schema(),
    "enums": {"enum": ["north", "east", "south", "west"]},
    "maxLength 24": record_schema(maxLength=24),
    "maxLength 2,000": record_schema(maxLength=2000),
    "pattern": {"type": "string", "pattern": "^[A-Za-z ]{1,40}$"},
}


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if args.tokenizer is None:
        raise UserError("name a folder with --tokenizer")
    tokenizer = load_tokenizer(args.tokenizer)
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, [])
    rounds = require_int("--max-tokens", args.max_tokens, 1)
    for name, item in _ITEMS.items():
        schema = {"type": "array", "items": item, "minItems": rounds}  # so that it never ends
        grammar = build_grammar(compiler, json_schema=schema)
        trees = list(_random_trees(Matcher(compiler, grammar), rounds))
        times = list(_milliseconds(Matcher(compiler, grammar), trees))
        yield {"schema": name, "ms a tree": statistics.mean(times), "slowest": max(times)}


def _random_trees(matcher: Matcher, count: int) -> Iterator[list[int]]:
    """Every draft is allowed, which is the most work. Each round accepts the first."""
    rng = random.Random(0)
    for _ in range(count):
        token_ids = [0]
        for parent in _PARENTS[1:]:
            mask = dict(matcher.walk(token_ids, _PARENTS))[parent]
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
            token_ids.append(int(allowed[rng.randrange(len(allowed))]))
        yield token_ids
        matcher.extend(token_ids[1:2])


def _milliseconds(matcher: Matcher, trees: list[list[int]]) -> Iterator[float]:
    for token_ids in trees:
        start = time.thread_time()
        for _ in matcher.walk(token_ids, _PARENTS):
            pass
        matcher.extend(token_ids[1:2])
        yield 1e3 * (time.thread_time() - start)

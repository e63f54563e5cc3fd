"""The costly part of making a grammar, which a worker process does."""

import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from kdtree_jax.errors import UserError, is_unicode
from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.schema.document import Document
from kdtree_jax.text.grammar.schema.lark import Lark
from kdtree_jax.text.grammar.schema.values import Values
from kdtree_jax.text.grammar.schema.writer import Writer

REFUSAL = "the request's schemas, regex or tools cannot be enforced"
CONTENT_RULE = "content"  # for an answer's schema or regex
_LONGEST_TO_COMPILE_TWICE = 300_000  # characters. Fast masks for counted strings need a second copy


class SchemaRule(NamedTuple):
    name: str  # by which the frame refers to it
    schema: Any
    label: str  # for errors
    strict: bool = True
    kind: str | None = None  # the JSON type that the value must have


class Job(NamedTuple):
    frame: str  # the grammar, less the rules for its schemas and its regex
    schemas: Sequence[SchemaRule] = ()
    regex: str | None = None
    has_text: bool = False  # whether the frame allows text of any kind where JSON could stand


class Written(NamedTuple):
    lark: str
    counts_characters: bool
    left_out: Sequence[str]  # the keywords that were not enforced somewhere
    compile_seconds: float  # of CPU time, for one output's matcher


def write(job: Job) -> Written:
    """The grammar is known to compile. This may take any time and memory, or crash."""
    lark = Lark()
    writer = Writer(lark)
    left_out: set[str] = set()
    alone = not job.has_text and job.regex is None
    for rule in (SchemaRule(*fields) for fields in job.schemas):
        document = Document(rule.schema, rule.label, strict=rule.strict)
        try:
            values = Values(document, rule.schema, kind=rule.kind)
            lark.define(rule.name, writer.write(values, alone=alone))
        except RecursionError:
            raise UserError(f"{rule.label} cannot be enforced: it nests too deeply") from None
        left_out |= document.left_out
    if job.regex is not None:
        lark.define(CONTENT_RULE, _regex_terminal(job.regex))
    start = time.thread_time()
    # Any special token does for the model's own in a trial.
    if problem := _problem(re.sub(r"<\[\d+\]>", "<[256]>", job.frame) + "\n" + lark.text()):
        raise UserError(f"{REFUSAL}: {problem}")
    text = f"{job.frame}\n{lark.text()}"
    counts_characters = writer.counts_characters and len(text) <= _LONGEST_TO_COMPILE_TWICE
    seconds = (time.thread_time() - start) * (2 if counts_characters else 1)
    return Written(text, counts_characters, sorted(left_out), seconds)


def _regex_terminal(regex: str) -> str:
    from llguidance import regex_to_lark

    if not is_unicode(regex):
        raise UserError("regex cannot be enforced: it has half of a surrogate pair")
    terminal = f"/{regex_to_lark(regex, use_ascii='d')}/"
    if problem := _problem(f"start: {terminal}"):
        raise UserError(f"regex cannot be enforced: {problem}")
    return terminal


def _problem(lark: str) -> str | None:
    matcher = library.byte_matcher(lark)
    matcher.compute_bitmask()
    problem = library.brief(matcher.get_error())
    if "symbols.len()" in problem or "CSymIdx" in problem:  # they are numbered in 16 bits
        return "they need more than 65,000 grammar symbols; send fewer tools or properties"
    if "fuel" in problem or "too many expressions" in problem or "too big" in problem:
        return "it is too complex"
    return "nothing matches it" if "NoExtension" in problem else problem or None

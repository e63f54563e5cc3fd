"""Makes a request's grammar from its schema, its regex and its tools."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar.calls import CallWriter, argument_rules
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.grammar import Grammar
from kdtree_jax.text.grammar.job import CONTENT_RULE, Job, SchemaRule
from kdtree_jax.text.grammar.limits import (
    FREE_SECONDS_A_SAMPLE,
    MAX_CHARACTERS,
    SECONDS_FOR_SAMPLES,
)
from kdtree_jax.text.grammar.thought_limit import ends_in
from kdtree_jax.text.grammar.tool_choice import CallRules
from kdtree_jax.text.grammar.workers import write_in_worker
from kdtree_jax.text.tokenizer import END_THINK, THINK, Tokenizer

_NO_CALLS = CallRules()


class _Thought(NamedTuple):
    opener: int
    closer: int
    is_open: bool


def build_grammar(
    compiler: GrammarCompiler,
    *,
    json_schema: dict[str, Any] | None = None,
    regex: str | None = None,
    rules: CallRules = _NO_CALLS,
    chat_ids: Sequence[int] | None = None,
    samples: int = 1,
) -> Grammar:
    """The grammar is known to compile, within the limits. A new one may block for some seconds.

    `chat_ids` is a chat's prompt; only a chat has reasoning.
    """
    tokenizer = compiler.tokenizer
    _require_small([json_schema, regex, *(each.get("parameters") for each in rules.functions)])
    schemas = argument_rules(rules)
    if json_schema is not None:
        schemas.append(SchemaRule(CONTENT_RULE, json_schema, "json_schema"))
    has_content = json_schema is not None or regex is not None
    has_text = not has_content and not rules.required and _has_bare_calls(tokenizer, rules)
    if has_content or rules.required or has_text:
        frame = _after_a_thought(tokenizer, chat_ids, _answer(tokenizer, has_content, rules), rules)
    else:
        frame = _text_and_calls(tokenizer, chat_ids, rules)
    if not schemas and regex is None:
        return frame
    written = write_in_worker(Job(frame.lark, schemas, regex, has_text))
    _require_few_samples(samples, written.compile_seconds)
    return frame._replace(lark=written.lark, counts_characters=written.counts_characters)


def regex_of_choices(choices: Sequence[str]) -> str:
    def escape(character: re.Match[str]) -> str:
        return f"\\x{ord(character[0]):02x}"

    # Only ASCII has a meaning in a regex.
    return "|".join(re.sub(r"(?!\w)[\x00-\x7f]", escape, choice) for choice in choices)


def _require_small(parts: list[Any]) -> None:
    try:
        size = sum(len(json.dumps(part, ensure_ascii=False)) for part in parts if part is not None)
    except ValueError:  # Python refuses to print it
        raise UserError("a schema has an integer of thousands of digits") from None
    if size > MAX_CHARACTERS:
        raise UserError(
            f"the schemas are too large: {size:,} characters, and the limit is {MAX_CHARACTERS:,}"
        )


def _require_few_samples(samples: int, seconds: float) -> None:
    excess = seconds - FREE_SECONDS_A_SAMPLE
    if (samples - 1) * excess > SECONDS_FOR_SAMPLES:
        raise UserError(
            f"the schemas, regex or tools take {seconds:.2f} s to compile for each sample, so n "
            f"may be at most {1 + int(SECONDS_FOR_SAMPLES / excess)}, got {samples}"
        )


def _text_and_calls(
    tokenizer: Tokenizer, chat_ids: Sequence[int] | None, rules: CallRules
) -> Grammar:
    """Text is a free span, which only a call's first marker ends."""
    lines = ["start: calls?", *CallWriter(tokenizer, rules).calls()] if rules.functions else []
    markers = _markers(tokenizer, rules)
    grammar = Grammar("\n".join(lines) or 'start: ""', starts_free=True, steering=markers)
    thought = _thought(tokenizer, chat_ids)
    if thought is None or not markers or _call_ends_thought(tokenizer, rules):
        return grammar  # then a thought is part of that span
    opener = None if thought.is_open else thought.opener
    return grammar._replace(seal_opener=opener, seal_closer=thought.closer)


def _has_bare_calls(tokenizer: Tokenizer, rules: CallRules) -> bool:
    return bool(rules.functions and tokenizer.require_call_format().optional_markers)


def _answer(tokenizer: Tokenizer, has_content: bool, rules: CallRules) -> list[str]:
    """Defines `answer`, which is all that follows the reasoning."""
    if not rules.functions:
        return [f"answer: {CONTENT_RULE}"]
    writer = CallWriter(tokenizer, rules)
    if rules.required:
        return ["answer: calls", *writer.calls()]
    if not has_content:
        return ["answer: TEXT? | calls", f"TEXT: {writer.text_that_is_no_call()}", *writer.calls()]
    # The lexer could not tell a bare call from an answer in JSON.
    return [f"answer: {CONTENT_RULE} | calls", *writer.calls(marked=True)]


def _after_a_thought(
    tokenizer: Tokenizer, chat_ids: Sequence[int] | None, answer: list[str], rules: CallRules
) -> Grammar:
    if (thought := _thought(tokenizer, chat_ids)) is None:
        return Grammar("\n".join(["start: answer", *answer]))
    opener, closer, is_open = thought
    rest = rf"<[{closer}]> /\n{{1,2}}/? answer"
    steering = [closer]
    if _call_ends_thought(tokenizer, rules):
        rest += " | calls" if rules.functions else ""
        steering += _markers(tokenizer, rules)
    start = rest if is_open else f"<[{opener}]> ({rest}) | answer"
    lark = "\n".join([f"start: {start}", *answer])
    return Grammar(lark, starts_free=is_open, free_after=[opener], steering=steering)


def _thought(tokenizer: Tokenizer, chat_ids: Sequence[int] | None) -> _Thought | None:
    """Follows `Transcript`: a thought is open already, or may open with the first token."""
    opener = tokenizer.special_ids.get(THINK)
    closer = tokenizer.special_ids.get(END_THINK)
    if chat_ids is None or opener is None or closer is None or ends_in(tokenizer, chat_ids, closer):
        return None
    return _Thought(opener, closer, tokenizer.ends_in_open_thought(chat_ids))


def _call_ends_thought(tokenizer: Tokenizer, rules: CallRules) -> bool:
    return rules.has_tools and tokenizer.require_call_format().call_ends_thought


def _markers(tokenizer: Tokenizer, rules: CallRules) -> list[int]:
    markers = tokenizer.require_call_format().markers if rules.has_tools else ()
    return sorted(tokenizer.special_ids[marker.name] for marker in markers)

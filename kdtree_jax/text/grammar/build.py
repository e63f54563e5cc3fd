"""Makes a request's grammar from its schema, its regex and its tools."""

from collections.abc import Sequence

from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar import schemas
from kdtree_jax.text.grammar.calls import CallWriter
from kdtree_jax.text.grammar.compiler import GrammarCompiler, brief, find_problem
from kdtree_jax.text.grammar.grammar import Grammar
from kdtree_jax.text.grammar.tool_choice import CallRules
from kdtree_jax.text.tokenizer import END_THINK, THINK, Tokenizer

_NO_CALLS = CallRules()


def build_grammar(
    compiler: GrammarCompiler,
    *,
    json_schema: schemas.Schema | None = None,
    regex: str | None = None,
    rules: CallRules = _NO_CALLS,
    chat_ids: Sequence[int] | None = None,
) -> Grammar:
    """The grammar is known to compile. `chat_ids` is a chat's prompt; only a chat has reasoning."""
    tokenizer = compiler.tokenizer
    parameters = [function.get("parameters") for function in rules.functions]
    schemas.require_small([json_schema, regex, *parameters], "the schemas are too large")
    content = None
    if json_schema is not None:
        content = schemas.strict_rule(json_schema, "json_schema")
    elif regex is not None:
        content = _regex_rule(regex)

    markers = []
    if rules.has_tools:
        markers = sorted(
            tokenizer.special_ids[each.name] for each in tokenizer.require_call_format().markers
        )
    if content is None and not rules.required and not _has_bare_calls(tokenizer, rules):
        # Reasoning and text are one free span, which only a call's first marker ends.
        lines = ["start: calls?", *CallWriter(tokenizer, rules).calls()] if rules.functions else []
        grammar = Grammar("\n".join(lines) or 'start: ""', starts_free=True, steering=markers)
    else:
        answer = _answer(tokenizer, content, rules)
        grammar = _after_a_thought(tokenizer, chat_ids, answer, rules, markers)
    if problem := compiler.compile(grammar.lark).get_error():
        raise UserError(f"the request's schemas or regex cannot be enforced: {brief(problem)}")
    return grammar


def _has_bare_calls(tokenizer: Tokenizer, rules: CallRules) -> bool:
    return bool(rules.functions and tokenizer.require_call_format().optional_markers)


def _answer(tokenizer: Tokenizer, content: str | None, rules: CallRules) -> list[str]:
    """Defines `answer`, which is all that follows the reasoning."""
    if not rules.functions:
        return [f"answer: {content}"]
    writer = CallWriter(tokenizer, rules)
    if rules.required:
        return ["answer: calls", *writer.calls()]
    if content is None:
        return ["answer: TEXT? | calls", f"TEXT: {writer.text_that_is_no_call()}", *writer.calls()]
    # The lexer could not tell a bare call from an answer in JSON.
    return ["answer: content | calls", f"content: {content}", *writer.calls(marked=True)]


def _after_a_thought(
    tokenizer: Tokenizer,
    chat_ids: Sequence[int] | None,
    answer: list[str],
    rules: CallRules,
    markers: list[int],
) -> Grammar:
    """Follows `Transcript`: a thought is open already, or opens with the first token."""
    opener = tokenizer.special_ids.get(THINK)
    closer = tokenizer.special_ids.get(END_THINK)
    if (
        chat_ids is None
        or opener is None
        or closer is None
        or _ends_in(tokenizer, chat_ids, closer)
    ):
        return Grammar("\n".join(["start: answer", *answer]))
    is_open = tokenizer.ends_in_open_thought(chat_ids)
    # A call's marker ends a thought too.
    rest = rf"<[{closer}]> /\n{{1,2}}/? answer" + (" | calls" if rules.functions else "")
    start = rest if is_open else f"<[{opener}]> ({rest}) | answer"
    return Grammar(
        "\n".join([f"start: {start}", *answer]),
        starts_free=is_open,
        free_after=[opener],
        steering=[closer, *markers],
    )


def _ends_in(tokenizer: Tokenizer, token_ids: Sequence[int], last: int) -> bool:
    """White space aside."""
    visible = (i for i in reversed(token_ids) if not tokenizer.token_bytes(i).isspace())
    return next(visible, None) == last


def _regex_rule(regex: str) -> str:
    from llguidance import regex_to_lark

    rule = f"/{regex_to_lark(regex, use_ascii='d')}/"
    if problem := find_problem(f"start: {rule}"):
        raise UserError(f"regex cannot be enforced: {problem}")
    return rule

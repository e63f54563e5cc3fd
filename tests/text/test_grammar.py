"""Grammars and their masks, with no model: a random one is a random choice from each mask."""

import json
import random
from functools import cache
from itertools import product

import jsonschema
import numpy as np
import pytest

from kdtree_jax import load_tokenizer
from kdtree_jax.errors import UserError
from kdtree_jax.text.grammar.build import build_grammar
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from kdtree_jax.text.grammar.grammar import Grammar
from kdtree_jax.text.grammar.limits import MAX_CHARACTERS
from kdtree_jax.text.grammar.matcher import Matcher, allows
from kdtree_jax.text.grammar.tool_choice import call_rules
from kdtree_jax.text.tools.declarations import MAX_TOOLS, check_tools
from kdtree_jax.text.transcript import Transcript
from tests.support import families

HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"unit": {"enum": ["c", "f"]}, "city": {"type": "string", "maxLength": 4}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = check_tools([{"name": "get.weather", "parameters": CITY, "strict": True}, {"name": "get"}])
NAMED = {"type": "function", "function": {"name": "get"}}


@cache
def compiler_of(tokenizer):
    """The model is wider than its tokenizer, as Qwen3 is."""
    return GrammarCompiler(tokenizer, tokenizer.vocab_size + 5, [tokenizer.eos_token_id])


class Pieces:
    """A tokenizer of the given tokens, of which the first 256 are the bytes."""

    def __init__(self, pieces):
        self.text_bytes = pieces.__getitem__
        self.special_ids = {}

    def encode(self, text):
        return list(text.encode())


class Chat:
    def __init__(self, tokenizer, tools=(), choice=None, *, thinking=True, parallel=None, **answer):
        self.tokenizer = tokenizer
        self.tools = tools
        self.prompt = tokenizer.apply_chat_template(HI, thinking=thinking, tools=tools)
        rules = call_rules(tools, choice, parallel)
        compiler = compiler_of(tokenizer)
        self.grammar = build_grammar(compiler, rules=rules, chat_ids=self.prompt, **answer)

    def matcher(self, *settings):
        grammar = Grammar(*json.loads(json.dumps(self.grammar)))  # as another host gets it
        return Matcher(compiler_of(self.tokenizer), grammar, *settings)

    def ids(self, text):
        return self.tokenizer.encode(text, allow_special=True)

    def accepts(self, text):
        return self.accepts_ids(self.ids(text))

    def accepts_ids(self, token_ids):
        matcher = self.matcher()
        for token_id in [*token_ids, self.tokenizer.eos_token_id]:
            if not allows(matcher.next_mask(), token_id):
                return False
            matcher.extend([token_id])
        return True

    def babble(self, rng):
        """A random output's transcript. Control tokens and closing brackets are favoured."""
        matcher = self.matcher()
        transcript = Transcript(self.tokenizer, (), self.prompt, chat=True, tools=self.tools)
        favoured = {*self.tokenizer.special_ids.values(), *self.ids('"'), *self.ids("]}")}
        while True:
            choices = allowed(matcher.next_mask())
            if rng.random() < 0.3:
                choices = sorted(favoured.intersection(choices)) or choices
            if (token_id := rng.choice(choices)) == self.tokenizer.eos_token_id:
                transcript.close()
                return transcript
            matcher.extend([token_id])
            transcript.extend([token_id])


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def written(tokenizer, *calls):
    form = tokenizer.call_format
    text = form.separator.join(form.write(name, 7, arguments) for name, arguments in calls)
    return f"{form.section[0].name}{text}{form.section[1].name}" if form.section else text


@pytest.mark.parametrize("name", families.CONTROLS)
@pytest.mark.parametrize("choice", ["required", NAMED])
def test_a_forced_call_is_certain_and_valid(family, name, choice):
    chat = Chat(family(name), TOOLS, choice)
    for seed in range(20):
        transcript = chat.babble(random.Random(seed))
        assert transcript.tool_calls and not transcript.text
        if choice == NAMED:
            assert [call.name for call in transcript.tool_calls] == ["get"]
        for call in transcript.tool_calls:
            jsonschema.validate(
                json.loads(call.arguments), {"const": {}} if call.name == "get" else CITY
            )


@pytest.mark.parametrize("name", families.CONTROLS)
def test_each_choice_allows_what_it_should(family, name):
    tokenizer = family(name)
    good = written(tokenizer, ("get.weather", '{"city": "Köln"}'))
    outputs = {
        "text": 'It is {"name": "get"} today.',
        "call": good,
        "other call": written(tokenizer, ("get", "{}")),
        "two calls": written(tokenizer, ("get", "{}"), ("get", "{}")),
        "bad arguments": good.replace('"Köln"', "3"),
        "unfinished": good[: good.index("Köln")],
    }

    def accepted(choice, **options):
        chat = Chat(tokenizer, TOOLS, choice, thinking=False, **options)
        return {kind for kind, text in outputs.items() if chat.accepts(text)}

    calls = {"call", "other call"}
    several = set() if name == "llama" else {"two calls"}
    assert accepted("auto") == {"text", *calls, *several}
    assert accepted("required") == calls | several
    assert accepted("required", parallel=False) == calls
    assert accepted(NAMED) == {"other call"}
    if name != "llama":  # whose calls are only text when nobody parses them
        assert accepted("none") == {"text"}
        assert not Chat(tokenizer, TOOLS).accepts(good.replace("get.weather", "undeclared"))


def test_llama_may_answer_in_json_or_mark_its_call(family):
    chat = Chat(family("llama"), TOOLS)
    assert chat.accepts('{"name": "Ada"}')
    assert chat.accepts('<|python_tag|>{"name":"get","parameters":{}}')
    assert not chat.accepts('<|python_tag|>{"name": "Ada", "parameters": {}}')


def test_reasoning_is_free_but_cannot_end_the_turn(family):
    kimi = Chat(family("kimi"), regex="[0-9]+")
    assert kimi.accepts("any <|tool_call_end|> thing</think>42")
    assert not kimi.accepts("any thing") and not kimi.accepts("</think>x")
    qwen = Chat(family("qwen3"), regex="[0-9]+")
    assert qwen.accepts("<think>\nhm\n</think>\n\n42") and qwen.accepts("42")
    direct = Chat(family("qwen3"), regex="[0-9]+", thinking=False)
    assert direct.accepts("42") and not direct.accepts("<think></think>42")


def test_a_call_may_end_a_thought_and_may_replace_a_json_answer(family):
    chat = Chat(family("kimi"), TOOLS, json_schema={"type": "integer"})
    assert chat.accepts("hm" + written(chat.tokenizer, ("get", "{}")))
    assert chat.accepts("hm</think>12") and not chat.accepts("hm</think>twelve")


def test_a_thought_that_ends_in_mid_path_starts_the_grammar_and_a_forbidden_draft_ends_its_branch(
    family,
):
    """Pitfalls of speculation: the branches under nodes 1 and 2 must not see each other."""
    chat = Chat(family("kimi"), regex="ab")
    tokens = chat.ids("r</think>xaxbb")
    parents = [-1, 0, 0, 1, 1, 3, 4]
    masks = dict(chat.matcher().walk(tokens, parents))
    assert sorted(masks) == [0, 1, 2, 3, 5]
    assert allowed(masks[1]) == sorted(chat.ids("a") + chat.ids("\n"))
    assert allowed(masks[3]) == chat.ids("b")
    assert allowed(masks[5]) == [chat.tokenizer.eos_token_id]
    assert len(allowed(masks[2])) > 256


@pytest.mark.parametrize("name", families.CONTROLS)
def test_every_node_gets_the_mask_of_a_fresh_matcher_on_its_own_path(family, name):
    chat = Chat(family(name), TOOLS, "required")
    rng = random.Random(0)
    matcher = chat.matcher((), 12)
    controls = set(chat.tokenizer.special_ids.values())

    def fresh_mask(path):
        fresh = chat.matcher((), 12)
        fresh.extend(path)
        return fresh.next_mask()

    output = []
    while chat.tokenizer.eos_token_id not in output and len(output) < 120:
        paths, parents = [output], [-1]
        for _ in range(7):
            parents.append(rng.choice([len(paths) - 1, rng.randrange(len(paths))]))
            choices = allowed(fresh_mask(paths[parents[-1]]))
            choices = rng.choice([choices, sorted(controls.intersection(choices)) or choices])
            paths.append([*paths[parents[-1]], rng.choice(choices)])
        tokens = [0, *(path[-1] for path in paths[1:])]
        masks = dict(matcher.walk(tokens, parents))
        assert all(np.array_equal(masks[node], fresh_mask(paths[node])) for node in range(8))
        abandoned = matcher.walk(tokens, parents)
        next(abandoned), next(abandoned)
        abandoned.close()
        matcher.extend(paths[-1][len(output) :])
        output = paths[-1]


def test_stop_tokens_come_only_where_the_answer_is_whole_and_min_tokens_yields_to_it(family):
    chat = Chat(family("llama"), regex="a{1,3}|b;")
    a, b, semicolon = chat.ids("ab;")
    stops = sorted([semicolon, chat.tokenizer.eos_token_id])
    masks = dict(chat.matcher([semicolon], 2).walk([0, a, a, b], [-1, 0, 1, 0]))
    assert allowed(masks[1]) == [a]
    assert allowed(masks[2]) == sorted([a, *stops])
    assert allowed(masks[3]) == [semicolon]
    short = chat.matcher([semicolon], 9)
    short.extend([a, a, a])
    assert allowed(short.next_mask()) == stops


def test_control_strings_in_a_schema_stay_text(family):
    chat = Chat(family("kimi"), thinking=False, json_schema={"const": "<|im_end|>"})
    assert json.loads(chat.babble(random.Random(0)).text) == "<|im_end|>"
    assert chat.accepts_ids(chat.tokenizer.encode('"<|im_end|>"'))
    assert not chat.accepts('"<|im_end|>"')


@pytest.mark.parametrize("name", families.CONTROLS)
def test_a_call_has_its_arguments_in_any_order(family, name):
    chat = Chat(family(name), TOOLS, "required", thinking=False)
    for arguments in '{"city": "Ulm", "unit": "c"}', '{"unit": "c", "city": "Ulm"}':
        assert chat.accepts(written(chat.tokenizer, ("get.weather", arguments)))


def test_only_a_strict_tool_is_refused_for_a_spot_that_cannot_be_enforced(family, caplog):
    tokenizer = family("llama")
    properties = {"hard": {"uniqueItems": True}, "easy": {"type": "integer"}}
    tool = {"name": "f", "parameters": {"properties": properties}}
    with pytest.raises(UserError, match=r"strict tool 'f' .*: uniqueItems at #/properties/hard"):
        Chat(tokenizer, check_tools([tool | {"strict": True}]))
    loose = Chat(tokenizer, check_tools([tool]), "required")
    assert loose.accepts(written(tokenizer, ("f", '{"hard": [], "easy": 1}')))
    assert not loose.accepts(written(tokenizer, ("f", '{"hard": [], "easy": "1"}')))
    assert "uniqueItems" in caplog.text and "hard" not in caplog.text


@pytest.mark.parametrize("choice", ["auto", "none", "required"])
def test_a_call_in_qwens_thought_is_only_reasoning(family, choice):
    chat = Chat(family("qwen3"), TOOLS, choice)
    call = written(chat.tokenizer, ("get", "{}"))
    answer = "Fine." if choice == "none" else call
    assert chat.accepts(f"<think><tool_call>draft</tool_call>{call}</think>\n\n{answer}")
    assert not chat.accepts(f"<think>{call}")
    assert not chat.accepts("<think></think><tool_call>draft</tool_call>")
    assert not chat.accepts("Late.<think><tool_call>draft</tool_call></think>")


def test_a_branch_never_gets_the_mask_of_its_sibling():
    """Both end in the same string, after as many lexemes, which is all that llguidance compares."""
    pieces = [bytes([byte]) for byte in range(256)] + [b'"x', b'"y']
    compiler = GrammarCompiler(Pieces(pieces), len(pieces), [])
    grammar = Grammar('start: "a" TEXT "x" | "b" TEXT "y"\nTEXT: /"[a-z]*"/')
    masks = dict(Matcher(compiler, grammar).walk(b'-a"b"', [-1, 0, 1, 0, 3]))
    assert [allowed(masks[node])[-1] for node in (2, 4)] == [256, 257]


@pytest.mark.parametrize(
    "text",
    [
        {"maxLength": 5},
        {"minLength": 62, "maxLength": 130},
        {"anyOf": [{"maxLength": 2}, {"const": "aaaa"}]},
    ],
)
def test_the_fast_masks_of_limited_strings_equal_llguidances_own(text):
    letters = [
        b"a",
        b" ",
        b'"',
        b",",
        b"\\",
        b"n",
        b"\n",
        b"\0",
        b"\1",
        b"\xc3",
        b"\xa9",
        "é".encode(),
    ]
    pieces = [bytes([byte]) for byte in range(256)] + [b"a" * 70, b'aaaa","aaa']
    pieces += [b"".join(each) for size in (2, 3) for each in product(letters, repeat=size)]
    compiler = GrammarCompiler(Pieces(pieces), len(pieces), [])
    schema = {"type": "array", "items": {"type": "string", **text}, "minItems": 1000}
    grammar = build_grammar(compiler, json_schema=schema)
    assert grammar.counts_characters == ("anyOf" not in text)
    fast, plain = (
        Matcher(compiler, grammar),
        Matcher(compiler, grammar._replace(counts_characters=False)),
    )
    rng = random.Random(0)
    for _ in range(300):
        choices = allowed(plain.next_mask())
        tokens, parents = [0, *rng.choices(choices, k=5)], [-1, 0, 0, 1, 2, 2]
        masks = dict(fast.walk(tokens, parents))
        np.testing.assert_equal(masks, dict(plain.walk(tokens, parents)))
        fast.extend(tokens[1:2]), plain.extend(tokens[1:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex cannot be enforced: .*unclosed group"),
        ({"regex": r"[^\s\S]"}, "regex cannot be enforced: nothing matches it"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"title": "a" * MAX_CHARACTERS}}, "the limit is 500,000"),
        ({"regex": "a\ud83d"}, "half of a surrogate pair"),
        ({"choice": "required"}, "no tools to call"),
        ({"choice": "any", "tools": TOOLS}, "tool_choice must be auto, none, required or"),
        ({"choice": NAMED, "tools": TOOLS[:1]}, "names 'get', which is not among the tools"),
    ],
)
def test_bad_requests_are_refused(family, options, message):
    with pytest.raises(UserError, match=message):
        Chat(family("llama"), **options)


def test_the_most_tools_that_a_request_may_have_are_served(family):
    schemas = ({"properties": {f"a{index}": {"type": "string"}}} for index in range(MAX_TOOLS))
    tools = [{"name": f"t{index}", "parameters": each} for index, each in enumerate(schemas)]
    chat = Chat(family("llama"), TOOLS)
    rules = call_rules(check_tools(tools), "required", None)
    chat.grammar = build_grammar(compiler_of(chat.tokenizer), rules=rules)
    assert chat.accepts(written(chat.tokenizer, ("t1000", '{"a1000": ""}')))
    with pytest.raises(UserError, match=r"for each sample, so n may be at most \d+, got 1000"):
        build_grammar(compiler_of(chat.tokenizer), rules=rules, samples=1000)
    with pytest.raises(UserError, match="1,025 tools, and the limit is 1,024"):
        check_tools([*tools, {"name": "more"}])


def test_kimis_own_vocabulary_takes_its_own_spelling_of_a_call(kimi_files):
    tokenizer = load_tokenizer(kimi_files)
    call = written(tokenizer, ("get.weather", '{"city": "北京", "unit": "c"}'))
    chat = Chat(tokenizer, TOOLS)
    assert chat.accepts(f"Let me look.</think>One moment.{call}")
    assert not chat.accepts(f"</think>{call.replace('unit', 'units')}")

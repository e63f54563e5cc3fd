"""Where a thinking budget closes a thought, and what truncation keeps. No model runs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from kdtree_jax import SamplingParams
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.options import Options
from kdtree_jax.text.grammar.grammar import Grammar
from kdtree_jax.text.grammar.matcher import Matcher
from tests.support import families, toy

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "get"}}]
TWO = SamplingParams(thinking_token_budget=2)


@pytest.fixture(scope="module")
def inputs_of(tmp_path_factory):
    def inputs_of(name, *, adds_bos=False):
        folder = tmp_path_factory.mktemp(name)
        library = families.write_tokenizer(folder, name)
        if adds_bos:
            bos = "<|begin_of_text|>"
            special = [(bos, library.token_to_id(bos))]
            library.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=special)
            library.save(str(folder / "tokenizer.json"))
        toy.write_config(folder, toy.LLAMA | {"vocab_size": 1024, "max_position_embeddings": 4096})
        return EngineConfig.make(Options(model=folder, tensor_parallel_size=1)).inputs

    return inputs_of


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def matcher_of(inputs, request):
    grammar = Grammar(*json.loads(json.dumps(request.grammar)))  # as another host gets it
    return Matcher(inputs.blueprint.grammars, grammar)


@pytest.mark.parametrize("name", ["kimi", "qwen3"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"choice": ["yes"]}, {}),
        ({}, {"tools": TOOLS}),
        ({}, {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
def test_only_the_node_at_the_budget_has_another_mask(name, settings, options, inputs_of):
    inputs = inputs_of(name)
    tokenizer = inputs.require_tokenizer()
    [a], closer = tokenizer.encode("a"), tokenizer.special_ids["</think>"]
    opening = [] if name == "kimi" else [tokenizer.special_ids["<think>"]]
    # One branch closes early, and one thinks on until it must close.
    tokens, parents = [a, a, closer, a, closer, a], [-1, 0, 1, 1, 3, 3]
    masks = []
    for budget in 2, 99:
        params = SamplingParams(thinking_token_budget=budget, **settings)
        matcher = matcher_of(inputs, inputs.chat_request(HI, params, True, **options))
        matcher.extend(opening)
        masks.append({node: allowed(mask) for node, mask in matcher.walk(tokens, parents)})
    limited, free = masks
    assert a in free[3] and free.pop(5)
    assert limited == free | {3: [closer]}


def test_a_call_ends_kimis_thought_so_the_budget_leaves_it_alone(inputs_of):
    inputs = inputs_of("kimi")
    tokenizer = inputs.require_tokenizer()
    matcher = matcher_of(inputs, inputs.chat_request(HI, TWO, True, tools=TOOLS))
    matcher.extend([*tokenizer.encode("a"), tokenizer.special_ids["<|tool_calls_section_begin|>"]])
    assert tokenizer.special_ids["<|tool_call_begin|>"] in allowed(matcher.next_mask())


@pytest.mark.parametrize(("name", "thinking"), [("kimi", False), ("qwen3", False), ("llama", True)])
def test_without_a_thought_a_budget_needs_no_masks(name, thinking, inputs_of):
    assert inputs_of(name).chat_request(HI, TWO, thinking).grammar is None


def test_truncation_keeps_a_texts_bos_and_a_chats_end(inputs_of):
    inputs = inputs_of("llama", adds_bos=True)
    tokenizer = inputs.require_tokenizer()
    params = SamplingParams(truncate_prompt_tokens=4, max_tokens=96)
    huge = "x " * 100_000 + "the end"
    [bos], whole = tokenizer.encode(""), tokenizer.encode(huge)
    assert inputs.request(huge, params).prompt_ids == [bos, *whole[-3:]]
    assert inputs.request(whole, params).prompt_ids == whole[-4:]
    turns = [{"role": "user", "content": huge}]
    chat = tokenizer.apply_chat_template(turns)
    assert inputs.chat_request(turns, params, True).prompt_ids == chat[-4:]
    for max_tokens, kept in (96, 4000), (None, 4095):
        fitting = replace(params, truncate_prompt_tokens=-1, max_tokens=max_tokens)
        assert inputs.request(whole, fitting).prompt_ids == whole[-kept:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choice": "yes"}, "choice must be a list"),
        ({"choice": []}, "non-empty strings"),
        ({"choice": ["a", ""]}, "non-empty strings"),
        ({"choice": ["\ud800"]}, "half of a character"),
        ({"choice": ["a" * 100_001]}, "the limit is 100,000"),
        ({"choice": ["a"], "regex": "a"}, "regex and choice cannot both be set"),
        ({"choice": ["a"], "ignore_eos": True}, "past the end of a choice"),
        ({"thinking_token_budget": -2}, "thinking_token_budget must be an integer"),
        ({"truncate_prompt_tokens": 0}, "would leave no prompt"),
        ({"include_stop_str_in_output": "no"}, "must be True or False"),
        ({"choice": ["a"]}, "choice is not for the pure functions"),
        ({"thinking_token_budget": 0}, "thinking_token_budget is not for the pure functions"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens is not for the pure functions"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        SamplingParams(**settings).check_pure()

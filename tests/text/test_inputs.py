"""What Python callers pass, and what they get back from a model that follows a script."""

import json
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams, generate
from kdtree_jax.errors import UserError, quote
from tests.support import families, toy

WORDS = ["Hm.", "Looking.", "functions.get-time:0", '{"zone": "UTC"}']
SCRIPT = [
    *("<think>", WORDS[0], "</think>", WORDS[1], "<|tool_calls_section_begin|>"),
    *("<|tool_call_begin|>", WORDS[2], "<|tool_call_argument_begin|>", WORDS[3]),
    *("<|tool_call_end|>", "<|tool_calls_section_end|>", "<|im_end|>"),
]
TOOLS = [families.tool("get-time", zone={"type": "string"})]
ASK = [{"role": "user", "content": "Time?"}]
WIDTH = 288
OPTIONS = {"dtype": "float32", "tensor_parallel_size": 1, "tree_budget": 0, "max_num_seqs": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each token of SCRIPT is followed by the next, and any other by id 0, which is "!"."""
    folder = tmp_path_factory.mktemp("scripted")
    library = families.write_tokenizer(folder, "kimi", words=WORDS)
    ids = list(map(library.token_to_id, SCRIPT))
    head = np.zeros((WIDTH, WIDTH), np.float32)
    head[ids[1:], ids[:-1]] = 1
    tensors = {"model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32), "lm_head.weight": head}
    layer = "model.layers.0."
    for name in ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(WIDTH, np.float32)
    for name in [f"self_attn.{n}" for n in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"{layer}{name}_proj.weight"] = np.zeros_like(head)
    config = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], WIDTH)
    config |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 3}
    config |= {"max_position_embeddings": 256, "rms_norm_eps": 1e-6}
    return toy.write_checkpoint(folder, config, tensors)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS)


def test_chat_returns_calls(llm):
    completion = llm.chat(ASK, tools=TOOLS)
    assert (completion.reasoning, completion.text) == ("Hm.", "Looking.")
    assert [(c.name, c.arguments) for c in completion.tool_calls] == [("get-time", WORDS[3])]
    assert completion.finish_reason == "tool_calls"
    cut = llm.chat(ASK, SamplingParams(max_tokens=8), tools=TOOLS)
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
    assert llm.chat(ASK, tools=TOOLS, chat_template_kwargs={"thinking": False}).reasoning is None
    assert llm.chat(ASK).finish_reason == "stop"


def test_a_batch_file_returns_calls(folder, tmp_path):
    body = {"model": "m", "messages": ASK, "tools": TOOLS, "tool_choice": "auto"}
    entries = [{"prompt": "Time?", "tools": TOOLS}, {"custom_id": "b", "body": body}]
    (tmp_path / "in.json").write_text(json.dumps(entries))
    flags = OPTIONS | {"model": folder, "prompts_file": tmp_path / "in.json"}
    flags["output"] = tmp_path / "out.jsonl"
    generate.main([f"--{name.replace('_', '-')}={value}" for name, value in flags.items()])
    results = list(map(json.loads, flags["output"].read_text().splitlines()))
    assert [result["finish_reason"] for result in results] == ["tool_calls"] * 2
    [call] = results[1]["tool_calls"]
    assert call == {"id": call["id"], "name": "get-time", "arguments": WORDS[3]}
    assert (results[1]["id"], results[1]["extra"]) == ("b", {"model": "m"})


def test_vllms_forms_of_a_prompt(llm):
    one = SamplingParams(max_tokens=1)
    [[think_end]] = [each.token_ids for each in llm.generate({"prompt": "Hm."}, one)]
    prompts = [{"prompt_token_ids": [think_end], "prompt": "x"}, {"prompt": "x"}]
    assert [each.text for each in llm.generate(prompts, sampling_params=one)] == ["Looking.", "!"]
    assert list(llm.stream_generate(prompts[0], one)) == ["Looking."]
    with pytest.raises(UserError, match="give only one"):
        llm.generate("x", one, sampling_params=one)


def test_a_templated_string_gets_a_warning_or_its_control_tokens(llm):
    one = SamplingParams(max_tokens=1)
    with pytest.warns(UserWarning, match="<think>.*allow_special"):
        assert llm.generate("<think>", one)[0].text == "!"
    with warnings.catch_warnings(action="error"):
        assert llm.generate("<think>", one, allow_special=True)[0].text == "Hm."
        assert list(llm.stream_generate("<think>", one, allow_special=True)) == ["Hm."]


def test_no_limit_runs_to_the_end_of_the_context(llm):
    [completion] = llm.generate("x" * 250, SamplingParams(max_tokens=None))
    assert (completion.text, completion.finish_reason) == ("!" * 6, "length")


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (ASK, "use chat"),
        ({"input_ids": [1]}, r"has the keys \['input_ids'\]"),
        ({"prompt": "a", "multi_modal_data": {"image": "a.png"}}, "has no vision tower"),
        ({"prompt_token_ids": "12"}, "must be a list"),
        (b"Hi", "must be a string or a list"),
        (type("Frame", (list,), {"columns": ["prompt"]})(["prompt"]), "pass the column"),
    ],
)
def test_what_is_no_prompt_is_refused(prompts, message, llm):
    with pytest.raises(UserError, match=message):
        llm.generate(prompts)


def test_neutral_values_and_array_scalars():
    assert SamplingParams(top_k=-1, logprobs=None, stop=None) == SamplingParams()
    assert SamplingParams(logprobs=0) == SamplingParams(logprobs=True)
    for seed in (np.uint64(7), np.array(7), jnp.arange(9)[7]):
        params = SamplingParams(seed=seed, temperature=jnp.float32(0.5), ignore_eos=np.True_)
        assert params == SamplingParams(seed=7, temperature=0.5, ignore_eos=True)
        assert type(params.seed) is int


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": "x" * 300_000}, "300,000 characters, and the limit is 4,096"),
        ({"stop": ["x"] * 257}, "257 strings, and the limit is 256"),
        ({"stop": ["\x1b[2J\n" * 10**5, 5]}, "must be a non-empty string"),
        ({"stop_token_ids": b"ab"}, "must be a list"),
        ({"seed": 10**5000}, "seed must be an integer"),
        ({"seed": jnp.array(True)}, "seed must be an integer"),
        ({"top_k": np.eye(30)}, "top_k must be an integer"),
    ],
    ids=range(7),
)
def test_limits_are_named_in_a_short_clean_line(settings, message):
    with pytest.raises(UserError, match=message) as error:
        SamplingParams(**settings)
    assert str(error.value).isprintable() and len(str(error.value)) < 200


def test_no_error_is_long_or_holds_a_control_character():
    message = str(UserError("cannot read \x1b]0;é\x07\u202e\n" + "x" * 10**6 + ": gone"))
    assert message.startswith("cannot read \\x1b]0;é\\x07\\u202e x") and message.endswith(": gone")
    assert len(message) < 1100
    assert quote("né") == "'né'"

"""/v1/completions and the tokenizer's routes."""

import json
from dataclasses import replace
from itertools import accumulate

import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading.locate import Source
from kdtree_jax.options import Options
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.api.completions import CompletionBody
from kdtree_jax.server.api.tokens import TokenizeBody
from kdtree_jax.server.model import ServedModel
from tests.support.servers import MODEL

PATH = "/v1/completions"


def ids_of(remote, text):
    return remote.ok("/tokenize", {"prompt": text})["tokens"]


def joined(remote, body):
    """A stream's chunks, put together as the choices of a reply that is not streamed."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, _ = remote.ok(PATH, body | options)
    choices = {}
    for [part] in (chunk["choices"] for chunk in chunks):
        if (whole := choices.setdefault(part["index"], part)) is not part:
            assert whole["finish_reason"] is None
            whole["finish_reason"] = part["finish_reason"]
            whole["text"] += part["text"]
            whole["token_ids"] += part["token_ids"]
            for key, values in part["logprobs"].items():
                whole["logprobs"][key] += values
    return {"choices": [choices[index] for index in sorted(choices)], "usage": last["usage"]}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_texts_and_ids_alone_and_in_lists(remote):
    create = remote.openai().completions.create
    ids = ids_of(remote, "It is ")
    for prompt in "It is ", ids, ["It is "], [ids]:
        [choice] = create(model=MODEL, prompt=prompt).choices
        assert (choice.text, choice.finish_reason) == ("fine in Oslo today.", "stop")
    reply = create(model=MODEL, prompt=["la-", "fine in "], n=2, echo=True)
    assert [c.text for c in reply.choices] == ["la-" * 17] * 2 + ["fine in Oslo today."] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 2 * 16 + 2 * 3)


def test_control_strings_in_a_raw_prompt_are_control_tokens(remote):
    reply = remote.ok(PATH, {"prompt": "<think>", "max_tokens": 3})
    assert reply["choices"][0]["text"] == "I should look it up.</think>"
    assert reply["usage"]["prompt_tokens"] == 1


def test_seeded_samples_are_those_of_llm_streamed_or_not(remote, llm, slow_steps):
    """At this temperature the script is noise, so most tokens are parts of characters."""
    settings = {"max_tokens": 12, "temperature": 30, "top_k": 200, "top_p": 1, "seed": 7, "n": 2}
    settings |= {"ignore_eos": True, "frequency_penalty": 1, "logprobs": 2}
    expected = llm.generate("Hé", SamplingParams(**settings, prompt_logprobs=2))
    body = {"prompt": "Hé", "echo": True, "return_token_ids": True, **settings}
    for reply in remote.ok(PATH, body), joined(remote, body):
        for choice, completion in zip(reply["choices"], expected, strict=True):
            assert choice["token_ids"] == completion.token_ids
            assert choice["text"] == "Hé" + completion.text
            scores = choice["logprobs"]
            assert scores["tokens"][:3] == ["H", "bytes:\\xc3", "bytes:\\xa9"]
            assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
            wanted = completion.prompt_logprobs[1:] + completion.logprobs
            assert scores["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-4)
            for token, logprob, top in list(zip(*map(scores.get, list(scores)[:3]), strict=True))[
                1:
            ]:
                assert top[token] == logprob and len(top) in (2, 3)


def test_scoring_as_lm_evaluation_harness_asks_for_it(remote):
    """It finds out whether a token was the greedy one by comparing floats."""
    prompts = [ids_of(remote, text) for text in ("It is fine in Oslo ", "It is Oslo today.")]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0, "seed": 1234}
    for max_tokens in 1, 0:
        greedy = []
        for choice in remote.ok(PATH, body | {"max_tokens": max_tokens})["choices"]:
            scores = choice["logprobs"]
            pairs = zip(scores["token_logprobs"][1:3], scores["top_logprobs"][1:3], strict=True)
            greedy.append([own == max(top.values()) for own, top in pairs])
            assert len(scores["tokens"]) == 3 + max_tokens
            assert scores["text_offset"] == [0, *accumulate(map(len, scores["tokens"][:-1]))]
        assert greedy == [[True, True], [False, True]]


def test_usage_ids_and_log_probabilities_end_at_a_stop_inside_a_block(remote):
    """The prompt has the whole line, so one round accepts tokens beyond the stop."""
    prompt = "It is fine in Oslo today.<|im_end|>x<|im_end|>It is "
    body = {"prompt": prompt, "stop": "lo", "logprobs": 0, "return_token_ids": True}
    for ask in lambda: remote.ok(PATH, body), lambda: joined(remote, body):
        accepted = remote.metric("spec_decode_num_accepted_tokens_total")
        generated = remote.metric("generation_tokens_total")
        reply = ask()
        [choice] = reply["choices"]
        assert remote.metric("spec_decode_num_accepted_tokens_total") > accepted
        assert (choice["text"], choice["finish_reason"]) == ("fine in Os", "stop")
        assert choice["token_ids"] == ids_of(remote, "fine in Oslo ")
        assert choice["logprobs"]["tokens"] == ["fine in ", "Oslo "]
        assert reply["usage"]["completion_tokens"] == 2
        assert remote.metric("generation_tokens_total") == generated + 2


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": 5}, "prompt must be"),
        ({"prompt": ["a", {"prompt": "b"}]}, "prompt must be"),
        ({"prompt": [[1], [9999]]}, "prompt 1"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": ["a"] * 17, "n": 128}, "2,048"),
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_a_400_that_names_it(remote, body, named):
    status, reply = remote.ask(PATH, body)
    assert status == 400 and named in reply["error"]["message"]


def test_the_tokenizers_routes(remote, llm):
    text = "naïve <think>"
    assert remote.ok("/detokenize", {"tokens": ids_of(remote, text)}) == {"prompt": text}
    assert ids_of(remote, "ab" * 300) == ids_of(remote, "ab") * 300  # encoded in several pieces
    messages = [{"role": "user", "content": text}]
    chat = remote.ok("/tokenize", {"messages": messages})
    assert chat["tokens"] == llm._config.blueprint.tokenizer.apply_chat_template(messages)
    assert chat["count"] == len(chat["tokens"])
    info = remote.ok("/tokenizer_info")
    assert info["eos_token"] == "<|im_end|>" and "tool_declare" in info["chat_template"]
    assert remote.ask("/detokenize", {"tokens": [-1]})[0] == remote.ask("/tokenize", {})[0] == 400


def test_a_bos_is_added_unless_the_request_says_not(llm, monkeypatch):
    model = ServedModel.read(llm._config, [MODEL])
    bos = model.tokenizer.special_ids["[EOS]"]
    monkeypatch.setattr(model.tokenizer._vocabulary, "leading_ids", (bos,))
    [letter] = model.tokenizer.encode("a")[1:]
    for text, add, ids in (
        ("a", True, [bos, letter]),
        ("a", False, [letter]),
        ("[EOS]", False, [bos]),
    ):
        data = json.dumps({"prompt": text, "add_special_tokens": add}).encode()
        assert TokenizeBody.parse(data).prepare(model)["tokens"] == ids
        assert CompletionBody.parse(data).prepare(model).choices[0].request.prompt_ids == ids


def test_sampling_defaults_are_the_checkpoints_and_else_openais(llm, tmp_path):
    def settings(generation, **asked):
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        blueprint = replace(llm._config.blueprint, target_source=Source(tmp_path))
        model = ServedModel.read(replace(llm._config, blueprint=blueprint), [MODEL])
        params = CompletionBody(prompt="a", **asked).prepare(model).choices[0].request.params
        return params.temperature, params.top_p, params.top_k

    assert settings({}) == (1, 1, 0)
    assert settings({"temperature": 0.6, "top_k": 20}, top_p=0.5) == (0.6, 0.5, 20)
    assert settings({"temperature": 0.6}, temperature=0) == (0, 1, 0)
    assert settings({"do_sample": False}) == (0, 1, 0)
    with pytest.raises(UserError, match=r"generation_config\.json: top_p"):
        settings({"top_p": 2})


def test_the_demo_says_that_it_cannot_chat():
    model = ServedModel.read(EngineConfig.make(Options()), ["demo"])
    with pytest.raises(UserError, match="demo has no chat template; use /v1/completions"):
        ChatBody(messages=[{"role": "user", "content": "Hi"}]).prepare(model)

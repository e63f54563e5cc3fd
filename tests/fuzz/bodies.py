"""Damaged requests for every endpoint. Each must be refused with a 4xx, or get a well-formed reply.

The suite runs a few seeds. With atheris installed, this searches for more, guided by coverage:

    python -m tests.fuzz.bodies -max_total_time=120 -timeout=10
"""

import ast
import copy
import json
import random
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from kdtree_jax.engine.delta import Delta
from kdtree_jax.layers.embed_head import Scores
from kdtree_jax.server.api.reply import Reply, to_json_in_pieces
from kdtree_jax.server.app import POSTS
from kdtree_jax.server.errors import as_http_error
from tests.support import commands, scripted_model

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "n": {"$ref": "#/$defs/n"}},
    "required": ["city"],
    "$defs": {"n": {"anyOf": [{"enum": [1, "a"]}, {"type": "array", "items": {"minimum": 0}}]}},
}
FUNCTION = {"name": "get_weather", "description": "Looks.", "parameters": SCHEMA}
CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
TEXT = {"type": "text", "text": "Hi"}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "stream": True, "cache_salt": "s"}
OPENAI = SAMPLING | {"n": 2, "stop": ["x"], "seed": 1, "logit_bias": {"5": 1}, "user": "u"}
CHAT = {
    "messages": [
        {"role": "developer", "content": [TEXT]},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": [TEXT, {"type": "image_url"}]},
        {"role": "user", "content": "Hi", "name": "ann"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"preserve_thinking": True},
}
USE = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "Hi"}}
REFERENCE = {"type": "tool_reference", "tool_name": "get_weather"}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT, DOCUMENT, REFERENCE]}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "So"}, TEXT, USE]},
        {"role": "user", "content": [RESULT, TEXT]},
    ],
    "tools": [{"name": "get_weather", "input_schema": SCHEMA, "defer_loading": False}],
    "tool_choice": {"type": "tool", "name": "get_weather"},
    "thinking": {"type": "enabled"},
    "metadata": {"user_id": "u"},
}
RESPONSES = SAMPLING | {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So"}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "sunny"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+"},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]},
    ],
    "tool_choice": {"type": "function", "name": "get_weather"},
    "metadata": {"a": "b"},
}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
SEEDS = [
    ("/v1/chat/completions", CHAT | OPENAI | {"logprobs": True, "tool_choice": "required"}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}),
    ("/v1/completions", OPENAI | {"prompt": [[5, 6], "é"], "echo": True, "logprobs": 2}),
    ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": SCHEMA}, "min_tokens": 1}),
    ("/v1/completions", {"prompt": [5], "regex": "[a-z]+", "stop_token_ids": [7]}),
    ("/v1/messages", MESSAGES | SAMPLING | {"stop_sequences": ["x"]}),
    ("/v1/messages", {"messages": CHAT["messages"][-1:], "output_config": {"format": FORMAT}}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/responses", RESPONSES),
    ("/v1/responses", {"input": "Hi", "text": {"format": FORMAT}}),
    ("/tokenize", CHAT),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**64, 10**400, 1e308, 5e-324, np.nan, np.inf),
    *("", " ", "\ud83d", "\0", "é\n", "<|im_end|>", "{", "{}", "#", "(", "a" * 3000),
    *([], {}, [[]], [{}], [None], [""], {"": ""}, json.loads("[" * 150 + "]" * 150)),
]


@cache
def words():
    """The names that the code looks for."""
    found = {name for body in POSTS.values() for name in body.model_fields}
    for folder in "server", "text":
        for path in (commands.ROOT / "kdtree_jax" / folder).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            found |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    return sorted(word for word in found if re.fullmatch(r"\$?[a-z][a-zA-Z_]+", word))


def places(value):
    """Each container with each of its keys."""
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, list | dict) else ():
        yield value, key
        yield from places(value[key])


def damaged_request(rng):
    path, body = rng.choice(SEEDS)
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2, 3])):
        owner, key = rng.choice(list(places(body)) or [(body, "model")])
        borrowed = [source[name] for source, name in places(rng.choice(SEEDS)[1])]
        value = copy.deepcopy(rng.choice(rng.choice([ODD_VALUES, ODD_VALUES, words(), borrowed])))
        match rng.choice(["set", "set", "add", "add a field", "delete"]):
            case "add" if isinstance(owner, list):
                owner.insert(key, value)
            case "add":
                owner[rng.choice(words())] = value
            case "add a field":
                body[rng.choice(list(POSTS[path].model_fields))] = value
            case "delete" if owner:
                del owner[key]
            case _:
                owner[key] = value
    data = bytearray(json.dumps(body).encode())
    if rng.randrange(16) == 15:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return path, data


def try_one(model, rng):
    """Returns the status."""
    path, data = damaged_request(rng)
    try:
        return answer(model, path, data, rng)
    except Exception as error:
        error.add_note(f"{path} {bytes(data)}")
        raise


def answer(model, path, data, rng):
    try:
        reply = POSTS[path].parse(data).prepare(model)
    except Exception as error:
        if (status := as_http_error(error).status) >= 500:
            raise
        return status
    if not isinstance(reply, Reply):
        texts = [to_json_in_pieces(reply)]
    elif reply.streams:
        events = reply.opening() + reply.heartbeat() + reply.render(finish(reply, rng))
        texts = re.findall("^data: ({.*)", events + reply.ending(), re.MULTILINE)
    else:
        texts = [to_json_in_pieces(reply.whole(finish(reply, rng)))]
    for text in texts:
        json.loads(
            text, parse_constant=lambda name: {}[f"the reply holds {name}, which is no JSON"]
        )
    return 200


def finish(reply, rng):
    """Stands in for the engine, with a run of the script or with noise."""
    tokenizer = reply.model.tokenizer
    script = [word for line in scripted_model.LINES[:2] for word in line][1:]
    scripted = tokenizer.encode("".join(dict.fromkeys(script)), allow_special=True)
    noise = [rng.randrange(tokenizer.vocab_size) for _ in range(4)]
    ids = rng.choice([scripted, noise])
    for choice in reply.choices:
        params = choice.request.params
        if params.prompt_logprobs:
            choice.output.add(Delta(0, prompt_scores=scores(len(choice.request.prompt_ids) - 1)))
        own = ids[: params.max_tokens]
        reason = rng.choice(["stop", "length"]) if own else "length"
        choice.output.add(Delta(0, own, scores(len(own)), finish_reason=reason))
    return [choice.take() for choice in reply.choices]


def scores(count):
    top_ids = np.tile(np.arange(20), (count, 1))
    return Scores(logprobs=np.zeros(count), top_logprobs=-np.float32(top_ids), top_ids=top_ids)


def main():
    import atheris

    class Steered(random.Random):
        """Its choices are the fuzzer's bytes."""

        def _randbelow(self, bound):
            return self.data.ConsumeIntInRange(0, bound - 1)

    def run(data):
        rng.data = atheris.FuzzedDataProvider(data)
        try_one(model, rng)

    rng = Steered()
    with tempfile.TemporaryDirectory() as folder:
        model = scripted_model.served(scripted_model.write(Path(folder)))
        for name, module in list(sys.modules.items()):
            if name.startswith(("kdtree_jax.server.api", "kdtree_jax.text", "kdtree_jax.inputs")):
                for function in functions_of(module):
                    atheris.instrument_func(function)
        atheris.Setup(sys.argv, run)
        atheris.Fuzz()


def functions_of(module):
    own = [
        each for each in vars(module).values() if getattr(each, "__module__", "") == module.__name__
    ]
    members = [member for each in own if isinstance(each, type) for member in vars(each).values()]
    unwrapped = (getattr(each, "__func__", each) for each in own + members)
    return [each for each in unwrapped if hasattr(each, "__code__")]


if __name__ == "__main__":
    main()

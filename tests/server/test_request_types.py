"""Walks the request types of the openai and anthropic packages, one field or value at a time."""

import json
import re
from collections.abc import Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

from kdtree_jax.errors import UserError
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.api.completions import CompletionBody
from kdtree_jax.server.api.messages import CountTokensBody, MessagesBody
from kdtree_jax.server.api.responses import ResponsesBody
from tests.support import commands, scripted_model

HI = [{"role": "user", "content": "Hi"}]
NOT_IN_THE_BODY = {"model", "betas", "user_profile_id", "workspace_id"}  # a name, and headers
# For each refusal, a word that docs/serving.md lists it by, and the paths that it covers.
ATTACHMENTS = r"(messages|input)\[(user|developer|system|message)\]\.content\[{}\].*"
OPENAI_MEDIA = "(image_url|input_(image|audio|file|video_reference)|file)"
CHAT = {
    "image": ATTACHMENTS.format(OPENAI_MEDIA),
    "audio": r"audio|modalities=audio",
    "moderation": "moderation",
    "web_search_options": "web_search_options",
    "functions": "functions|function_call",
    "custom": r"(tools|tool_choice)\[custom\]",
}
COMPLETIONS = {"suffix": "suffix", "best_of": "best_of"}
RESPONSES = {
    "image": ATTACHMENTS.format(OPENAI_MEDIA),
    "moderation": "moderation",
    "previous_response_id": "previous_response_id|conversation|prompt|background=True",
    "item_reference": r"input(\[(item_reference|compaction_trigger)\])?",
    "configuration_update": r"input\[configuration_update\]\.tools",
    "top_logprobs": r"top_logprobs|include=message\.output_text\.logprobs",
    "web_search": r"(tools|tool_choice)\[(?!function|custom|namespace|tool_search|allowed)\w+\]",
}
MESSAGES = {
    "image": ATTACHMENTS.format("(image|document|container_upload)"),
    "thinking": ATTACHMENTS.format(r"((redacted_)?thinking|\w*tool_use)"),
    "web_search": r"(tools|.*\.definition)\[(?!custom|tool_search)\w+\]",
}
CONTAINER = {"container": "container"}
BETA = {"mcp_servers": r"mcp_servers.*|thread.*|compaction.*|resumption\[enabled\]"}
# What a field needs beside it to be valid.
TOOL = {"name": "a", "input_schema": {"type": "object"}}
BESIDE = {
    (ChatBody, "top_logprobs"): {"logprobs": True},
    (ChatBody, "tool_choice"): {"tools": [{"type": "function", "function": {"name": "a"}}]},
    (ResponsesBody, "tool_choice"): {"tools": [{"type": "function", "name": "a"}]},
    (MessagesBody, "tool_choice"): {"tools": [TOOL]},
    (CountTokensBody, "tool_choice"): {"tools": [TOOL]},
}
SAMPLES = {str: "a", int: 2, float: 0.5, object: {}, bytes: "a"}
BY_NAME = {
    "logit_bias": {"1": 1},
    "schema": {"type": "object"},
    "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "a"}}]},
}


def options(hint):
    """The members of a union, with each literal value and each bool as one of its own."""
    hint = getattr(hint, "__value__", hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, Annotated):
        return options(arguments[0])
    if origin in (Union, UnionType):
        return [option for each in arguments if each is not NoneType for option in options(each)]
    if origin is Literal or hint is bool:
        return [Literal[value] for value in arguments or (False, True)]
    return [] if hasattr(hint, "model_fields") else [hint]  # a reply's block, which has a twin


@cache
def fields(kind):
    return get_type_hints(kind, include_extras=True)


def item_hint(option):
    origin = get_origin(option)
    is_list = origin not in (None, Literal) and not issubclass(origin, Mapping)
    return get_args(option)[0] if is_list else None


def least(option, name):
    """The smallest value of a type: its required fields, and one item in a list."""
    if name in BY_NAME and get_origin(option) is not Literal:
        return BY_NAME[name]
    if get_origin(option) is Literal:
        return get_args(option)[0]
    if is_typeddict(option):
        needed = (k for k, hint in fields(option).items() if k == "type" or is_required(hint))
        return {key: least(options(fields(option)[key])[0], key) for key in needed}
    if item := item_hint(option):
        first = least(options(item)[0], "")
        return [{"type": "function", "name": "a"} if first == {} and name == "tools" else first]
    return SAMPLES.get(option, {})


def is_required(hint):
    return get_origin(hint) is Required or any(map(is_required, get_args(hint)[:1]))


class Walk:
    def __init__(self, body_type, model):
        self.body_type = body_type
        self.model = model
        self.served = set()
        self.refused = {}
        self._opened = set()

    def visit(self, hint, path, put):
        """`put` makes a whole body with a value in this place. A refused value is not opened."""
        name = path.rpartition(".")[2]
        for option in options(hint):
            if (item := item_hint(option)) and least(options(item)[0], "") != {}:
                self.visit(item, path, lambda value: put([value]))
                continue
            value = least(option, name)
            place = path + label(option, value)
            if self._is_served(place, put(value)) and is_typeddict(option):
                self._open(option, value, place, put)

    def _open(self, kind, value, place, put):
        if (key := (kind, re.sub(r"\]\..*", "", place), place.count("."))) not in self._opened:
            self._opened.add(key)
            for name, hint in fields(kind).items():
                tag = name in ("type", "role") and len(options(hint)) == 1
                if not tag:
                    self.visit(hint, f"{place}.{name}", lambda new, n=name: put(value | {n: new}))

    def _is_served(self, place, body):
        try:
            self.body_type.parse(json.dumps(body).encode()).prepare(self.model)
        except UserError as error:
            self.refused[place] = str(error)
            return False
        self.served.add(place)
        return True


def label(option, value):
    if get_origin(option) is Literal:
        return f"={value}"
    tag = isinstance(value, dict) and (value.get("role") or value.get("type"))
    return f"[{tag}]" if tag else ""


@pytest.mark.parametrize(
    ("body_type", "request_type", "refusals"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming, CHAT),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming, COMPLETIONS),
        (ResponsesBody, response_create_params.ResponseCreateParamsStreaming, RESPONSES),
        (MessagesBody, message_create_params.MessageCreateParamsStreaming, MESSAGES | CONTAINER),
        (
            MessagesBody,
            beta_create_params.MessageCreateParamsStreaming,
            MESSAGES | CONTAINER | BETA,
        ),
        (CountTokensBody, message_count_tokens_params.MessageCountTokensParams, MESSAGES),
    ],
    ids=["chat", "completions", "responses", "messages", "beta messages", "count"],
)
def test_each_field_and_value_is_served_or_a_documented_refusal(
    body_type, request_type, refusals, scripted_folder
):
    walk = Walk(body_type, scripted_model.served(scripted_folder))
    base = {CompletionBody: {"prompt": "Hi"}, ResponsesBody: {"input": HI}}
    base = base.get(body_type, {"messages": HI})

    def body_with(name, value):
        if name in ("messages", "input") and isinstance(value, list):
            value = [*HI, *value, *HI]
        return base | BESIDE.get((body_type, name), {}) | {name: value}

    for name, hint in fields(request_type).items():
        if name not in NOT_IN_THE_BODY:
            walk.visit(hint, name, lambda value, name=name: body_with(name, value))

    listed = re.compile("|".join(refusals.values()))
    assert {path: why for path, why in walk.refused.items() if not listed.fullmatch(path)} == {}
    assert len(walk.served) > len(fields(request_type))
    page = (commands.ROOT / "docs/serving.md").read_text()
    documented = page.partition("\n## Refusals")[2].partition("\n## ")[0]
    for word, paths in refusals.items():
        assert word in documented
        assert any(re.fullmatch(paths, path) for path in walk.refused), f"{word} is served now"
    assert [name for name in body_type.IGNORED if f"`{name}`" not in page] == []

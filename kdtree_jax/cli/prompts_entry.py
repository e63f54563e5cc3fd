"""One record of a batch file: its prompt, its settings, and the fields that pass through."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from kdtree_jax.cli import other_engines
from kdtree_jax.cli.prompts import make_chat_request, make_request, make_turn
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, blaming, quote, require_choice, require_shallow
from kdtree_jax.fields import parse_json
from kdtree_jax.text.grammar.response_format import schema_of

SETTINGS = [field.name for field in fields(SamplingParams)]
# Data sets have columns named `choice`, so an entry gives that setting under vLLM's names.
_SETTING_KEYS = [name for name in SETTINGS if name != "choice"]
PROMPT_TYPES = {"prompt": str, "messages": list, "prompt_ids": list}
_CALL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
_CHAT_OPTIONS = *_CALL_OPTIONS, "chat_template_kwargs", "continue_final_message"
# OpenAI's, vLLM's and transformers' names for ours.
_SYNONYMS = {
    "prompt_token_ids": "prompt_ids",
    "max_completion_tokens": "max_tokens",
    "num_return_sequences": "n",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "no_stop_trim": "include_stop_str_in_output",
}
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_CONSTRAINTS = "response_format", "structured_outputs", "guided_json", "guided_regex"
KEYS = [
    *PROMPT_TYPES,
    "id",
    *_SETTING_KEYS,
    *_CHAT_OPTIONS,
    *_SYNONYMS,
    *("top_logprobs", "response_format", "structured_outputs"),
    *("best_of", "echo", "stream"),  # taken if they do nothing, and left out of `extra`
]
_IMAGE_COLUMNS = "image", "images", "image_url", "image_path", "image_file"  # of data sets
_OPENAI_URLS = "/v1/chat/completions", "/v1/completions"
_OPENAI_LABELS = "model", "user", "metadata", "store"  # fields of a body that set nothing


@dataclass(frozen=True)
class Entry:
    where: str
    id: Any
    kind: str  # a key of PROMPT_TYPES, or "raw" for a text that takes no chat template
    prompt: Any
    params: SamplingParams
    chat_options: dict[str, Any]
    extra: dict[str, Any]

    @property
    def labels(self) -> dict[str, Any]:
        """What its result repeats."""
        return {"id": self.id, **({"extra": self.extra} if self.extra else {})}

    @property
    def call_options(self) -> dict[str, Any]:
        return {key: self.chat_options[key] for key in _CALL_OPTIONS if key in self.chat_options}

    def request(self, args: argparse.Namespace, config: EngineConfig) -> Request:
        with blaming(self.where):
            request = self._request(args, config)
            if config.blueprint.images is not None and not request.images:
                self._refuse_unseen_images()
        return request

    def _request(self, args: argparse.Namespace, config: EngineConfig) -> Request:
        if self.kind == "raw":
            return config.inputs.request(self.prompt, self.params, allow_special=True)
        if self.kind != "messages" and not self.chat_options:
            return make_request(args, config, self.prompt, self.params)
        messages = self.prompt if self.kind == "messages" else [make_turn(self.prompt)]
        return make_chat_request(args, config, messages, self.params, **self.chat_options)

    def _refuse_unseen_images(self) -> None:
        """Such a field would pass to the result, beside an answer from a model that saw nothing."""
        for key, value in self.extra.items():
            if key.lower() in _IMAGE_COLUMNS and value:
                raise UserError(
                    f"the model would not see {quote(key)}; give an image as a part of messages, "
                    "or rename the field to pass it to the result"
                )


def make_entry(where: str, record: Any, defaults: SamplingParams) -> Entry:
    """An entry's own settings replace `defaults`."""
    with blaming(where):
        if not isinstance(record, dict):
            raise UserError('expected an object such as {"prompt": "..."}')
        require_shallow("the entry", record)
        openai = "body" in record and PROMPT_TYPES.keys().isdisjoint(record)
        record = _from_openai(record) if openai else record
        given = _known_fields(record)
        if alternatives := given.pop("top_logprobs", 0):  # OpenAI's name for the count
            given["logprobs"] = alternatives
        extra = {key: value for key, value in record.items() if key not in KEYS}
        kinds = [key for key in PROMPT_TYPES if key in given]
        ours = *_SETTING_KEYS, *_CHAT_OPTIONS, *_CONSTRAINTS, *([] if kinds else PROMPT_TYPES)
        other_engines.refuse_near_misses(extra, ours)
        if isinstance(extra.get("choice"), list):
            advice = "to make the answer one of its items, name it guided_choice"
            warnings.warn(f"an entry's choice only passes to the result; {advice}", stacklevel=1)
        if len(kinds) != 1:
            found = f"; it has {quote(list(extra))}" if extra and not kinds else ""
            raise UserError(f"give exactly one of {', '.join(PROMPT_TYPES)}{found}")
        [kind] = kinds
        if not isinstance(prompt := given[kind], PROMPT_TYPES[kind]) or not prompt:
            raise UserError(
                f"{kind} must be a non-empty {'string' if kind == 'prompt' else 'list'}"
            )
        kind = "raw" if openai and kind == "prompt" else kind
        chat_options = _chat_options(given)
        if chat_options and kind not in ("prompt", "messages"):
            raise UserError(f"{next(iter(chat_options))} needs messages")
        schema = schema_of(given.get("response_format"))
        if schema is not None and given.setdefault("json_schema", schema) != schema:
            raise UserError("response_format and json_schema differ; give one")
        params = replace(defaults, **{key: _whole(given[key]) for key in SETTINGS if key in given})
        return Entry(where, given.get("id"), kind, prompt, params, chat_options, extra)


def _chat_options(given: dict[str, Any]) -> dict[str, Any]:
    """Leaves out those that do nothing, so that they do not make a chat of a plain prompt."""
    options = {key: given[key] for key in _CHAT_OPTIONS if given.get(key, {}) not in ({}, [])}
    if options.get("continue_final_message") is False:
        del options["continue_final_message"]
    if "tools" not in options and options.get("tool_choice", "auto") in ("auto", "none"):
        options.pop("tool_choice", None)
        options.pop("parallel_tool_calls", None)
    return options


def _from_openai(record: dict[str, Any]) -> dict[str, Any]:
    """Flattens a line of OpenAI's Batch API."""
    if not isinstance(body := record["body"], dict):
        raise UserError("body must be an object")
    require_choice("url", record.get("url", _OPENAI_URLS[0]), _OPENAI_URLS)
    for key, value in body.items():
        known = key in (*KEYS, *_OPENAI_LABELS) or other_engines.is_other_engines(key)
        if not known and value is not None:
            raise UserError(f"the body's {quote(key)} is not supported")
    renamed = {"custom_id": "id"}
    if isinstance(body.get("prompt"), list):
        renamed["prompt"] = "prompt_ids"
    outer = {key: value for key, value in record.items() if key not in ("body", "method", "url")}
    return {renamed.get(key, key): value for key, value in (outer | body).items()}


def _known_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Under our own names. It refuses another engine's settings that would change the result."""
    continues = record.get("continue_final_message") is True
    for key, value in record.items():
        if not (continues and key == "add_generation_prompt"):  # vLLM wants it false there
            other_engines.refuse_unless_neutral(key, value)
    pairs = [(_SYNONYMS.get(key, key), value) for key, value in record.items() if key in KEYS]
    given: dict[str, Any] = {}
    for name, value in [*pairs, *_structured_outputs(record.get("structured_outputs"))]:
        if name == "json_schema" and isinstance(value, str):  # vLLM and SGLang take its text
            value = parse_json(value, name)
        if value is None:
            continue
        if given.setdefault(name, value) is not value and given[name] != value:
            raise UserError(f"{name} is given under two names, with different values")
    return given


def _structured_outputs(section: Any) -> Iterator[tuple[str, Any]]:
    """vLLM's, as our settings."""
    if not isinstance(section, dict | None):
        raise UserError(f"structured_outputs must be an object, got {quote(section)}")
    for key, value in (section or {}).items():
        if key in _STRUCTURED_OUTPUTS:
            yield _STRUCTURED_OUTPUTS[key], value
        elif key == "json_object" and value is True:
            yield "response_format", {"type": key}
        elif value:
            taken = "only json, regex and choice are taken"
            raise UserError(f"structured_outputs has {quote(key)}; {taken}")


def _whole(value: Any) -> Any:
    """Data frames write an integer column with gaps as 32.0. A larger float has lost digits."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value

"""Checks prompts and conversations against the model, and makes requests of them."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import PromptTooLongError, UserError, quote, require_bool, require_int
from kdtree_jax.image_inputs import ImageInputs, Placed, given_images
from kdtree_jax.images.prompt_image import after_cutting
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.album import Album
from kdtree_jax.text.continuation import is_continued
from kdtree_jax.text.files import NO_TOKENIZER
from kdtree_jax.text.grammar.build import build_grammar, regex_of_choices
from kdtree_jax.text.grammar.grammar import ANYTHING
from kdtree_jax.text.grammar.thought_limit import thought_limit
from kdtree_jax.text.grammar.tool_choice import CallRules, ToolChoice, call_rules
from kdtree_jax.text.messages import Message, text_messages
from kdtree_jax.text.tools.allowed import callable_tools
from kdtree_jax.text.tools.declarations import Tool, check_tools

Prompt = str | Sequence[int] | Mapping[str, Any]


def prompt_list(prompts: Any) -> list[Prompt]:
    """A bare string or dict is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "columns"):  # iterating over a data frame gives its columns' names
        raise UserError("prompts is a whole table; pass the column that holds them")
    if not hasattr(prompts, "__iter__") or isinstance(prompts, bytes):
        raise UserError(f"prompts must be a string or a list of prompts, got {quote(prompts)}")
    return list(prompts)


def is_list_of_conversations(messages: Any) -> bool:
    lists = list, tuple
    return isinstance(messages, lists) and bool(messages) and isinstance(messages[0], lists)


@dataclass(frozen=True)
class InputProcessor:
    blueprint: Blueprint
    max_model_len: int
    opens_paths: bool = True  # of images. A server's callers must not read its files
    tenant: str | None = None  # images are remembered apart for each

    def require_tokenizer(self) -> Tokenizer:
        if self.blueprint.tokenizer is None:
            raise UserError(
                f"{self.blueprint.target_source.folder} {NO_TOKENIZER}, "
                "so prompts and stops must be given as token ids"
            )
        return self.blueprint.tokenizer

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        label: str = "the prompt",
        *,
        allow_special: bool = False,
    ) -> Request:
        self._check_settings(params)
        if sources := given_images(prompt, label):
            placed = self._with_images(prompt, sources, params, label, allow_special)
            request = self._fitted(placed, params, label)
        else:
            ids = self.prompt_ids(prompt, params, label, allow_special=allow_special)
            request = Request(ids, params)
        return self.with_thought_limit(self._constrained(request, CallRules()))

    def chat_request(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        thinking: bool,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        continue_final_message: bool = False,
        album: Album | None = None,
    ) -> Request:
        """`album` has the images that were already taken out of the messages."""
        label = "the conversation"
        album = album or Album()
        messages = text_messages(messages, album)
        for index, role in enumerate(message["role"] for message in messages):
            # Kimi's template takes a role that it does not know for the system's.
            if not re.fullmatch("[a-z_]+", role):
                raise UserError(f"message {index} has the role {quote(role)}; write it like 'user'")
        is_begun = is_continued(messages, continue_final_message) and messages[-1]["content"]
        if is_begun and params.constrains_answer:
            raise UserError(
                "a choice, schema or regex describes a whole answer, so it cannot be used to "
                "continue one; drop it, or the last turn's text"
            )
        tools = check_tools(tools)
        allowed, tool_choice = callable_tools(tools, tool_choice)
        rules = call_rules(allowed, tool_choice, parallel_tool_calls)
        self._check_settings(params)
        # A template may leave out most of an assistant's turn.
        shown = (message["content"] for message in messages if message["role"] != "assistant")
        self._refuse_far_too_long(sum(map(len, shown)), params, label)
        tokenizer = self.require_tokenizer()
        placed = self.chat_ids(
            messages,
            album,
            params.cache_salt,
            thinking=thinking,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            context=self._longest_input(params),
        )
        if tools:
            tokenizer.require_call_format()
        # Past calls lead a model to call again, even with no tools. The grammar forbids that.
        has_called = any("tool_calls" in message for message in messages)
        if tools or (has_called and tokenizer.call_format):
            rules = rules._replace(has_tools=True)
        request = self._fitted(placed, params, label)._replace(chat=True, tools=tuple(allowed))
        return self.with_thought_limit(self._constrained(request, rules))

    def chat_ids(
        self,
        messages: Sequence[Message],
        album: Album,
        salt: str | None = None,
        context: float = math.inf,
        **options: Any,
    ) -> Placed:
        """Takes what `text_messages` made, and the options of `apply_chat_template`."""
        tokenizer = self.require_tokenizer()
        render = partial(tokenizer.apply_chat_template, album=album, context=context, **options)
        return self._images(salt, context).in_chat(messages, album, tokenizer, render)

    def prompt_ids(
        self, prompt: Prompt, params: SamplingParams, label: str, *, allow_special: bool = False
    ) -> list[int]:
        """The ids of a prompt that fits the context."""
        allow_special = require_bool("allow_special", allow_special)
        if isinstance(prompt, Mapping):
            prompt = _unwrap(prompt, label)
        if isinstance(prompt, str):
            encoded = self.encode(prompt, params, label, allow_special)
            prompt = self._truncated(encoded, params, is_text=True)
        ids = self._checked_ids(prompt, params, label)
        self.blueprint.check_context(min(len(ids) + params.max_tokens, self.max_model_len))
        return ids

    def with_thought_limit(self, request: Request) -> Request:
        """Puts its thinking budget into its grammar, for its own prompt."""
        if (budget := request.params.thinking_token_budget) is None:
            return request
        tokenizer = self.require_tokenizer()
        limit = thought_limit(tokenizer, request.prompt_ids, budget, has_tools=bool(request.tools))
        if limit is None and request.grammar is None:
            return request
        return request._replace(grammar=(request.grammar or ANYTHING)._replace(thought_limit=limit))

    def _images(self, salt: str | None, context: float) -> ImageInputs:
        return ImageInputs(self.blueprint, (self.tenant, salt), self.opens_paths, context)

    def _with_images(
        self, given: Any, sources: list[Any], params: SamplingParams, label: str, special: bool
    ) -> Placed:
        """With images, a text's placeholders are always control tokens."""
        images = self._images(params.cache_salt, self._longest_input(params))
        placeholder = images.placeholder(label)
        if isinstance(prompt := _unwrap(given, label), str):
            tokenizer = self.require_tokenizer()
            other = tokenizer.find_control(prompt.replace(tokenizer.decode([placeholder]), " "))
            if not require_bool("allow_special", special) and other:
                raise UserError(
                    f"{label} has images and the control string {other[0]}; if it is already "
                    "templated, pass allow_special=True (--allow-special), or else use chat"
                )
            prompt = self.encode(prompt, params, label, allow_special=True)
        return images.in_prompt(list(_id_list(prompt, label)), sources, label)

    def _fitted(self, placed: Placed, params: SamplingParams, label: str) -> Request:
        whole, images = placed
        ids = self.prompt_ids(whole, params, label)
        return Request(ids, params, images=after_cutting(images, len(whole) - len(ids)))

    def _check_settings(self, params: SamplingParams) -> None:
        self._token_ids(params.stop_token_ids, "each of stop_token_ids")
        self._token_ids(list(params.logit_bias or ()), "each id of logit_bias")
        if params.stop:
            self.require_tokenizer()
        stop_ids = {*params.stop_token_ids, *self.blueprint.stop_token_ids}
        if params.min_tokens and len(stop_ids) >= self.blueprint.target.config.vocab_size:
            raise UserError("min_tokens cannot be met, since every token is among stop_token_ids")

    def _constrained(self, request: Request, rules: CallRules) -> Request:
        params = request.params
        if not params.constrains_answer and not rules.has_tools:
            return request
        if (compiler := self.blueprint.grammars) is None:
            folder = self.blueprint.target_source.folder
            raise UserError(f"{folder} {NO_TOKENIZER}, which choice, json_schema and regex need")
        if not compiler.stop_token_ids and not params.stop_token_ids:
            raise UserError("this model has no stop token to end an answer; give stop_token_ids")
        grammar = build_grammar(
            compiler,
            json_schema=None if params.json_schema is None else dict(params.json_schema),
            regex=params.regex if params.choice is None else regex_of_choices(params.choice),
            rules=rules,
            samples=params.n,
            chat_ids=request.prompt_ids if request.chat else None,
        )
        return request._replace(grammar=grammar)

    def encode(
        self, text: str, params: SamplingParams, label: str, allow_special: bool
    ) -> list[int]:
        """All of a text's ids, before any truncation."""
        self._refuse_far_too_long(len(text), params, label)
        tokenizer = self.require_tokenizer()
        if not allow_special and (control := tokenizer.find_control(text)):
            warnings.warn(
                f"a prompt holds the control string {control[0]}, which is encoded as text; if "
                "the prompt is already templated, pass allow_special=True (--allow-special)",
                stacklevel=5,
            )
        context = self._longest_input(params)
        return tokenizer.encode(text, allow_special=allow_special, context=context)

    def _longest_input(self, params: SamplingParams) -> float:
        return math.inf if params.truncate_prompt_tokens else self.max_model_len

    def _truncated(
        self, ids: Sequence[int], params: SamplingParams, *, is_text: bool = False
    ) -> Sequence[int]:
        """The last ids, as `truncate_prompt_tokens` asks. A text keeps its BOS, as in vLLM."""
        count = params.truncate_prompt_tokens
        if count == -1:
            room = self.max_model_len - params.max_tokens
            count = room if room > 0 else self.max_model_len - 1
        if count is None or len(ids) <= count:
            return ids
        leading = self.require_tokenizer().encode("")[: count - 1] if is_text else []
        return [*leading, *ids[len(leading) - count :]]

    def _checked_ids(self, ids: Any, params: SamplingParams, label: str) -> list[int]:
        ids = self._truncated(_id_list(ids, label), params)
        generates = params.max_tokens > 0
        if len(ids) + generates > (context := self.max_model_len):
            problem = "leaves no room for output in" if generates else "is more than"
            raise PromptTooLongError(
                f"{label} has {len(ids)} tokens, which {problem} the context "
                f"of {context} (max_model_len); shorten it"
            )
        return self._token_ids(ids, f"each token id of {label}")

    def _refuse_far_too_long(self, characters: int, params: SamplingParams, label: str) -> None:
        """Spares the time that it takes to encode a huge text."""
        context = self._longest_input(params)
        if characters > context * self.require_tokenizer().longest_token:
            raise PromptTooLongError(
                f"{label} has {characters:,} characters, more than the context of {context} tokens "
                "(max_model_len) can hold; shorten it"
            )

    def _token_ids(self, ids: Sequence[int], label: str) -> list[int]:
        highest = self.blueprint.target.config.vocab_size - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= highest:
            return list(ids)  # the usual case, without a Python call for each token
        return [require_int(label, token_id, 0, highest) for token_id in ids]


def _id_list(ids: Any, label: str) -> Sequence[Any]:
    if hasattr(ids, "__array__"):
        ids = np.asarray(ids).tolist()
    if not isinstance(ids, list | tuple | range):
        raise UserError(f"{label} must be a string or a list of token ids, got {quote(ids)}")
    if not ids:
        raise UserError(f"{label} is empty; give at least one token")
    return ids


def _unwrap(prompt: Mapping[str, Any], label: str) -> Any:
    """vLLM's forms. Where it gives both keys, the text only says what the ids spell."""
    given = {key: value for key, value in prompt.items() if value is not None}
    given.pop("multi_modal_data", None)
    if "role" in given or "messages" in given:
        raise UserError(f"{label} is part of a conversation; use chat")
    if not given or given.keys() - {"prompt", "prompt_token_ids"}:
        raise UserError(
            f"{label} has the keys {quote(list(given))}; give only prompt or prompt_token_ids"
        )
    if isinstance(ids := given.get("prompt_token_ids"), str):
        raise UserError(f"{label}'s prompt_token_ids must be a list, got {quote(ids)}")
    return given["prompt"] if ids is None else ids

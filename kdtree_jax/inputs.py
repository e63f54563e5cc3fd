"""Checks prompts and conversations against the model, and makes requests of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.chat import Message, text_messages
from kdtree_jax.text.files import NO_TOKENIZER

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class InputProcessor:
    blueprint: Blueprint
    max_model_len: int

    def require_tokenizer(self) -> Tokenizer:
        if self.blueprint.tokenizer is None:
            raise UserError(
                f"{self.blueprint.target_source.folder} {NO_TOKENIZER}, "
                "so prompts and stops must be given as token ids"
            )
        return self.blueprint.tokenizer

    def request(self, prompt: Prompt, params: SamplingParams, label: str = "the prompt") -> Request:
        self._token_ids(params.stop_token_ids, "each of stop_token_ids")
        if params.stop:
            self.require_tokenizer()
        return Request(self._prompt_ids(prompt, label), params)

    def chat_request(
        self, messages: Sequence[Message], params: SamplingParams, thinking: bool
    ) -> Request:
        label, messages = "the conversation", text_messages(messages)
        for index, role in enumerate(message["role"] for message in messages):
            # Templates take a role that they do not know for the system's, or drop its message.
            if not re.fullmatch("[a-z_]+", role):
                raise UserError(f"message {index} has the role {role!r}; write it like 'user'")
        # A template may leave out most of an assistant's turn.
        shown = (m.get("content") or "" for m in messages if m["role"] != "assistant")
        self._refuse_far_too_long(sum(map(len, shown)), label)
        ids = self.require_tokenizer().apply_chat_template(messages, thinking=thinking)
        return self.request(ids, params, label)._replace(chat=True)

    def _prompt_ids(self, prompt: Prompt, label: str) -> list[int]:
        ids: Any = prompt
        if isinstance(prompt, str):
            self._refuse_far_too_long(len(prompt), label)
            ids = self.require_tokenizer().encode(prompt)
        if hasattr(ids, "__array__"):
            ids = np.asarray(ids).tolist()
        if not isinstance(ids, list | tuple | range):
            raise UserError(f"{label} must be a string or a list of token ids, got {prompt!r}")
        if not ids:
            raise UserError(f"{label} is empty; give at least one token")
        if len(ids) >= (context := self.max_model_len):
            raise UserError(
                f"{label} has {len(ids)} tokens, which leaves no room for output in the context "
                f"of {context} (max_model_len); shorten it"
            )
        return self._token_ids(ids, f"each token id of {label}")

    def _refuse_far_too_long(self, characters: int, label: str) -> None:
        """Spares the time that it takes to encode a huge text."""
        context = self.max_model_len
        if characters > context * self.require_tokenizer().longest_token:
            raise UserError(
                f"{label} has {characters:,} characters, more than the context of {context} tokens "
                "(max_model_len) can hold; shorten it"
            )

    def _token_ids(self, ids: Sequence[int], label: str) -> list[int]:
        highest = self.blueprint.target.config.vocab_size - 1
        return [require_int(label, token_id, 0, highest) for token_id in ids]

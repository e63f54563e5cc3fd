"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from functools import cache
from typing import Any

from kdtree_jax.errors import UserError, require_int
from kdtree_jax.server.api.body import Body
from kdtree_jax.server.api.conversation import Conversation
from kdtree_jax.server.api.logprobs import Speller
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.files import read_named_tokens
from kdtree_jax.text.messages import mend_unicode


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True  # for a prompt. A template has its own
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    return_token_strs: bool = False

    def prepare(self, model: ServedModel) -> Json:
        ids = self._token_ids(model)
        speller = Speller(model.tokenizer, as_ids=False)
        return {
            "count": len(ids),
            "max_model_len": model.inputs.max_model_len,
            "tokens": ids,
            "token_strs": list(map(cache(speller.name), ids)) if self.return_token_strs else None,
        }

    def _token_ids(self, model: ServedModel) -> list[int]:
        if self.prompt is not None and self.messages is None:
            model.check_text(self.prompt)
            ids = model.inputs.require_tokenizer().encode(
                mend_unicode(self.prompt), allow_special=True
            )
            return ids if self.add_special_tokens else without_leading_ids(model, self.prompt, ids)
        if self.prompt is not None or self.messages is None:
            raise UserError("give exactly one of prompt and messages")
        conversation = Conversation(
            messages=self.messages,
            tools=self.tools,
            switches=self.chat_template_kwargs,
            continues=self.continue_final_message,
        )
        return conversation.token_ids(model, add_generation_prompt=self.add_generation_prompt)


class DetokenizeBody(Body):
    tokens: list[Any]

    def prepare(self, model: ServedModel) -> Json:
        highest = model.inputs.blueprint.target.config.vocab_size - 1
        ids = [require_int("each of tokens", token_id, 0, highest) for token_id in self.tokens]
        return {"prompt": model.inputs.require_tokenizer().decode(ids)}


def tokenizer_info(model: ServedModel) -> Json:
    return {
        "chat_template": model.inputs.require_tokenizer().template_source,
        **read_named_tokens(model.inputs.blueprint.target_source.folder),
        "model_max_length": model.inputs.max_model_len,
    }


def without_leading_ids(model: ServedModel, text: str, ids: list[int]) -> list[int]:
    """Takes off the BOS that encoding added, unless the text itself spells it."""
    tokenizer = model.inputs.require_tokenizer()
    leading = tokenizer.encode("")
    return ids if text.startswith(tokenizer.decode(leading)) else ids[len(leading) :]

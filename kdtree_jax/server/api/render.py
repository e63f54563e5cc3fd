"""vLLM's /render routes: a request's prompt as ids, without running it.

Routers ask for them to find the replica that has the prompt's pages.
"""

from typing import Any

from kdtree_jax.engine.request import Request
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.api.completions import CompletionBody
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.model import ServedModel

_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "ignore_eos"),
)


class RenderChatBody(ChatBody):
    """The `token_ids` that /v1/chat/completions would run for this request, and its settings."""

    def prepare(self, model: ServedModel) -> Any:
        return _rendered(model, super().prepare(model).choices[0].request)


class RenderCompletionBody(CompletionBody):
    """The same for /v1/completions, in a list with an item for each prompt."""

    def prepare(self, model: ServedModel) -> Any:
        requests = (choice.request for choice in super().prepare(model).choices)
        return [_rendered(model, request) for request in requests if not request.sample]


def _rendered(model: ServedModel, request: Request) -> Json:
    room = model.inputs.max_model_len - len(request.prompt_ids)
    settings = {name: getattr(request.params, name) for name in _SETTINGS}
    return {
        "model": model.name,
        "token_ids": request.prompt_ids,
        "sampling_params": settings | {"max_tokens": min(request.params.max_tokens, room)},
    }

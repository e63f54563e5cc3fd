"""The one form that all three chat endpoints are translated into."""

from dataclasses import dataclass, field
from typing import Any

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.model import ServedModel


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """`LLM.chat`'s arguments."""

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_calls: bool = True
    thinking: bool = True
    switches: Json = field(default_factory=dict)  # chat_template_kwargs

    def request(self, model: ServedModel, params: SamplingParams) -> Request:
        model.require_template()
        return model.inputs.chat_request(
            self.messages,
            params,
            self.thinking,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_calls,
            chat_template_kwargs=self.switches,
        )

    def token_ids(self, model: ServedModel, *, add_generation_prompt: bool = True) -> list[int]:
        """The prompt, even if the context cannot hold it."""
        return model.require_template().apply_chat_template(
            self.messages,
            thinking=self.thinking,
            add_generation_prompt=add_generation_prompt,
            tools=self.tools or None,
            chat_template_kwargs=self.switches,
        )


def function_tool(name: str, description: str | None, parameters: Any, strict: Any = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

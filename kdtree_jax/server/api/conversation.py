"""The one form that all three chat endpoints are translated into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kdtree_jax.engine.request import Request
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.album import Album
from kdtree_jax.text.chat import template_switches
from kdtree_jax.text.messages import text_messages


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """`LLM.chat`'s arguments."""

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_calls: bool = True
    thinking: bool | None = None  # None if the request does not say
    switches: Json = field(default_factory=dict)  # chat_template_kwargs
    continues: bool = False  # continue_final_message
    album: Album = field(default_factory=Album)  # has the images whose marks are in `messages`

    def request(self, model: ServedModel, **settings: Any) -> Request:
        """`settings` are those of `ServedModel.sampling`."""
        self._check(model)
        switches = self._all_switches(model)
        thinks = switches["thinking"]
        return model.inputs.chat_request(
            self.messages,
            model.sampling(thinking=thinks, **settings),
            thinks,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_calls,
            chat_template_kwargs=switches,
            continue_final_message=self.continues,
            album=self.album,
        )

    def token_ids(self, model: ServedModel, *, add_generation_prompt: bool = True) -> list[int]:
        """The prompt, even if the context cannot hold it."""
        self._check(model)
        ids, _ = model.inputs.chat_ids(
            text_messages(self.messages, self.album),
            self.album,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continues,
            tools=self.tools or None,
            chat_template_kwargs=self._all_switches(model),
        )
        return ids

    def _check(self, model: ServedModel) -> None:
        model.require_template()
        if model.max_text is not None:
            without_images = text_messages(self.messages, Album())
            model.check_text(without_images, self.tools, self.switches)

    def _all_switches(self, model: ServedModel) -> Json:
        """The request's own, over the server's defaults."""
        thinking = model.thinks is not False if self.thinking is None else self.thinking
        return model.template_defaults | template_switches(thinking, self.switches)


def each_object(name: str, items: Any) -> Iterator[Fields]:
    """For lists whose items come in many types, with fields that clients keep adding to."""
    return Fields({name: items}, "the body").each_section(name)


def function_tool(name: str, description: str | None, parameters: Any, strict: Any = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def past_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def past_result(call_id: str | None, text: str, **fields: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text, **fields}

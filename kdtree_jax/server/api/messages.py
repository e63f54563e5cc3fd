"""Anthropic's /v1/messages, as a conversation."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.body import Body, Section, objects, text_of, text_part
from kdtree_jax.server.api.conversation import (
    Conversation,
    function_tool,
    named_choice,
    past_call,
)
from kdtree_jax.server.api.messages_reply import MessagesReply
from kdtree_jax.server.api.reply import Json, Reply
from kdtree_jax.server.model import ServedModel

_TEXT = ("text",)
# Claude Code puts this line first. It changes with each request, so no page would ever be shared.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")


class Thinking(Section):
    IGNORED = {"budget_tokens", "display"}

    type: Literal["enabled", "adaptive", "disabled"]


class ToolChoice(Section):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise UserError("tool_choice.name is required")
        return named_choice(self.name)


class OutputFormat(Section):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Section):
    IGNORED = {"effort"}

    format: OutputFormat | None = None


class KeepThinking(Section):
    """The one edit of the context that asks us to remove nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Section):
    edits: list[KeepThinking] = []


class CountTokensBody(Body):
    IGNORED = {"metadata", "cache_control", "service_tier", "speed", "inference_geo"}
    NEUTRAL = {"mcp_servers": [[]]}

    messages: list[Any] = Field(min_length=1)
    system: Any = None
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> Reply | Json:
        return {"input_tokens": len(self.conversation().token_ids(model))}

    def conversation(self) -> Conversation:
        turns = [turn for each in objects("messages", self.messages) for turn in _turns(each)]
        system = _system_text(self.system)
        keeps = {"preserve_thinking": True} if self.context_management.edits else {}
        return Conversation(
            messages=[{"role": "system", "content": system}, *turns] if system else turns,
            tools=list(map(_tool, objects("tools", self.tools))),
            tool_choice=self.tool_choice.as_openai(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            switches=keeps | self.chat_template_kwargs,
        )


class MessagesBody(CountTokensBody):
    stream: bool = False
    max_tokens: Any = None
    stop_sequences: list[str] = []
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    cache_salt: Any = None

    def prepare(self, model: ServedModel) -> Reply:
        conversation = self.conversation()
        if conversation.messages[-1]["role"] == "assistant":
            raise UserError("the last message is the assistant's, and prefill is not supported")
        output_format = self.output_config.format or self.output_format
        params = model.sampling(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            cache_salt=self.cache_salt,
            json_schema=output_format and output_format.json_schema,
        )
        return MessagesReply(model, [conversation.request(model, params)], streams=self.stream)


def _system_text(system: Any) -> str:
    if isinstance(system, str):
        texts = [system]
    else:
        texts = [text_part(block, _TEXT) for block in objects("system", system or [])]
    return "".join(_BILLING_LINE.sub("", text) for text in texts)


def _turns(message: Fields) -> Iterator[Json]:
    """A system message in mid-conversation stays there. Moving it would change the prefix."""
    if (role := message.string("role")) not in ("user", "assistant", "system"):
        raise message.error("role", f"must be user, assistant or system, got {quote(role)}")
    if isinstance(content := message.values.get("content"), str):
        yield {"role": role, "content": content}
    elif role == "assistant":
        yield _assistant_turn(message.sections("content"))
    else:
        yield from _results_and_text(role, message.sections("content"))


def _assistant_turn(blocks: list[Fields]) -> Json:
    turn: Json = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
    for block in blocks:
        match block.string("type"):
            case "thinking":
                turn["reasoning"] += block.string("thinking")
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case "tool_use":
                arguments = dict(block.section("input").values)
                call = past_call(block.string("id"), block.string("name"), arguments)
                turn["tool_calls"].append(call)
            case _:
                turn["content"] += text_part(block, _TEXT)
    return turn


def _results_and_text(role: str, blocks: list[Fields]) -> Iterator[Json]:
    texts = []
    for block in blocks:
        if block.string("type") == "tool_result":
            result = text_of(block, "content", _TEXT)
            yield {"role": "tool", "tool_call_id": block.string("tool_use_id"), "content": result}
        else:
            texts.append(text_part(block, _TEXT))
    if texts or not blocks:
        yield {"role": role, "content": "".join(texts)}


def _tool(tool: Fields) -> Json:
    if (kind := tool.string("type", "custom")) != "custom":
        raise tool.error("type", f"is {quote(kind)}, but only the client's own tools are supported")
    return function_tool(
        tool.string("name"),
        tool.string("description", None),
        tool.section("input_schema").values,
        tool.boolean("strict", False),
    )

"""Anthropic's /v1/messages, as a conversation."""

from typing import Any, Literal

from pydantic import Field

from kdtree_jax.decode.setting_checks import require_thinking_budget
from kdtree_jax.errors import UserError
from kdtree_jax.server.api.body import Body, Section
from kdtree_jax.server.api.conversation import Conversation, named_choice
from kdtree_jax.server.api.messages_history import History
from kdtree_jax.server.api.messages_reply import MessagesReply
from kdtree_jax.server.api.reply import Json, Reply
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.parts import type_of


class Thinking(Section):
    IGNORED = {"display", "block_binding"}

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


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
    IGNORED = {"effort", "task_budget"}

    format: OutputFormat | None = None


class ContextManagement(Section):
    """Edits are hints. They would shorten the context, and the model sees all of it instead."""

    edits: list[Any] = []

    def keeps_all_thinking(self) -> bool:
        edits = (edit for edit in self.edits if type_of(edit).startswith("clear_thinking"))
        return any(edit.get("keep") in ("all", {"type": "all"}) for edit in edits)


class CountTokensBody(Body):
    IGNORED = {
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    }
    NEUTRAL = {"mcp_servers": [[]], "resumption": [{"type": "disabled"}]}

    messages: list[Any] = Field(min_length=1)
    system: Any = None
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> Reply | Json:
        return {"input_tokens": len(self.conversation(model).token_ids(model))}

    def conversation(self, model: ServedModel) -> Conversation:
        history = History(self.system, self.messages, self.tools)
        keeps = {"preserve_thinking": True} if self.context_management.keeps_all_thinking() else {}
        last = history.turns[-1] if history.turns else {}
        return Conversation(
            messages=history.turns,
            album=history.album,
            tools=history.functions(self.tool_choice.name),
            tool_choice=self.tool_choice.as_openai(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self._thinks(model),
            switches=keeps | self.chat_template_kwargs,
            continues=self._continues(last),
        )

    def _continues(self, last_turn: Json) -> bool:
        """A history that ends in calls can be counted, though it cannot be continued."""
        return last_turn.get("role") == "assistant" and not last_turn.get("tool_calls")

    def _thinks(self, model: ServedModel) -> bool:
        if self.thinking is None:
            return bool(model.thinks) or model.require_template().always_thinks
        if self.thinking.type == "between_tools":
            return bool(self.tools) or model.require_template().always_thinks
        return self.thinking.type != "disabled"


class MessagesBody(CountTokensBody):
    stream: bool = False
    max_tokens: Any = None
    stop_sequences: list[str] = []
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    cache_salt: Any = None

    def prepare(self, model: ServedModel) -> Reply:
        budget = None if self.thinking is None else self.thinking.budget_tokens
        output_format = self.output_config.format or self.output_format
        request = self.conversation(model).request(
            model,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            cache_salt=self.cache_salt,
            thinking_token_budget=require_thinking_budget(budget, "thinking.budget_tokens"),
            json_schema=output_format and output_format.json_schema,
        )
        return MessagesReply(model, [request], streams=self.stream)

    def _continues(self, last_turn: Json) -> bool:
        return last_turn.get("role") == "assistant"

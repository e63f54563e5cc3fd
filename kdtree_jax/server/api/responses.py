"""OpenAI's /v1/responses, as a conversation. Nothing is stored, so the input is all of it."""

import json
from typing import Any, Literal

from pydantic import Field

from kdtree_jax.errors import MAX_NESTING, UserError, require_shallow
from kdtree_jax.server.api.body import Body, Section
from kdtree_jax.server.api.chat import Effort
from kdtree_jax.server.api.conversation import Conversation
from kdtree_jax.server.api.openai import LABELS, ROUTERS_DEFAULTS
from kdtree_jax.server.api.reply import Json, to_json
from kdtree_jax.server.api.responses_history import History
from kdtree_jax.server.api.responses_reply import ResponsesReply
from kdtree_jax.server.api.responses_tools import Toolbox
from kdtree_jax.server.model import ServedModel

_SAME_NAMES = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "cache_salt"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("thinking_token_budget", "include_stop_str_in_output"),
}


class Reasoning(Section):
    IGNORED = {"summary", "generate_summary", "mode", "experimental"}

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class TextFormat(Section):
    IGNORED = {"name", "description", "strict"}  # every schema is enforced

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    def as_schema(self) -> Json | None:
        if self.json_schema is not None and self.type == "text":
            raise UserError("text.format has a schema, so its type must be json_schema")
        if self.json_schema is None and self.type == "json_schema":
            raise UserError("text.format has the type json_schema, so it needs a schema")
        if self.json_schema is None and self.type == "json_object":
            return {"type": "object"}
        return self.json_schema


class Text(Section):
    IGNORED = {"verbosity"}

    format: TextFormat = TextFormat()


class ResponsesBody(Body):
    IGNORED = LABELS - {"metadata"} | {
        *("client_metadata", "stream_options", "max_tool_calls", "access_programs", "image"),
        *("background_options", "storage_routing", "truncation", "context_management"),
    }
    NEUTRAL = ROUTERS_DEFAULTS | {
        "previous_response_id": [],
        "conversation": [],
        "background": [False],
        "top_logprobs": [0],
    }

    input: Any = []
    instructions: str | None = None
    stream: bool = False
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    # Most name parts of items that we never write. The reasoning is always there, as plain text.
    include: list[str] = []
    metadata: dict[str, str] = {}
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    stop: Any = None
    seed: Any = None
    cache_salt: Any = None
    thinking_token_budget: Any = None
    include_stop_str_in_output: bool = False
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> ResponsesReply:
        if "message.output_text.logprobs" in self.include:
            raise UserError("include cannot have logprobs; chat completions give them")
        toolbox = Toolbox(self.tools)
        history = History(self.input, toolbox)
        if not (turns := history.turns()) and not self.instructions:
            raise UserError("input is required, with at least one message")
        # A configuration_update is checked as the request's own fields are.
        updated = self.parse(to_json(history.settings).encode())
        effort = updated.reasoning.effort or self.reasoning.effort
        text = updated.text if "text" in history.settings else self.text
        tool_choice = toolbox.choice(self.tool_choice)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        context = self.reasoning.context
        keeps = {} if context == "auto" else {"preserve_thinking": context == "all_turns"}
        conversation = Conversation(
            messages=[*system, *turns],
            album=history.album,
            tools=toolbox.functions(),
            tool_choice=tool_choice,
            parallel_calls=self.parallel_tool_calls,
            thinking=None if effort is None else effort != "none",
            switches=keeps | self.chat_template_kwargs,
        )
        request = conversation.request(
            model,
            **{name: getattr(self, name) for name in _SAME_NAMES},
            max_tokens=self.max_output_tokens,
            json_schema=text.format.as_schema(),
        )
        repeated = {
            "instructions": self.instructions,
            "tools": self.tools,
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "metadata": self.metadata,
            "max_output_tokens": self.max_output_tokens,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
        }
        require_shallow("tools or tool_choice", repeated, MAX_NESTING + 10)
        # Python reads NaN and 1e999 in a tool, and would write them back as no client can read.
        repeated = json.loads(to_json(repeated), parse_constant=lambda _: None)
        return ResponsesReply(model, request, toolbox, repeated, streams=self.stream)

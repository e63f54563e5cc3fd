"""OpenAI's /v1/responses, as a conversation. Nothing is stored, so the input is all of it."""

from typing import Any, Literal

from pydantic import Field

from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.body import Body, Section, objects, text_of
from kdtree_jax.server.api.chat import Effort
from kdtree_jax.server.api.conversation import Conversation, named_choice
from kdtree_jax.server.api.openai import LABELS
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.api.responses_reply import ResponsesReply
from kdtree_jax.server.api.responses_tools import Toolbox, call_of, function_name
from kdtree_jax.server.model import ServedModel

_TEXT = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"


class Reasoning(Section):
    IGNORED = {"summary", "generate_summary"}

    effort: Effort | None = None


class TextFormat(Section):
    IGNORED = {"name", "description", "strict"}  # every schema is enforced

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    def as_schema(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UserError("text.format needs a schema exactly if its type is json_schema")
        return {"type": "object"} if self.type == "json_object" else self.json_schema


class Text(Section):
    IGNORED = {"verbosity"}

    format: TextFormat = TextFormat()


class ResponsesBody(Body):
    IGNORED = LABELS - {"metadata"} | {"client_metadata", "stream_options", "max_tool_calls"}
    NEUTRAL = {
        "previous_response_id": [],
        "conversation": [],
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "context_management": [[]],
    }

    input: Any
    instructions: str | None = None
    stream: bool = False
    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    # The reasoning comes as plain text, which a client can send back just as well.
    include: list[Literal["reasoning.encrypted_content"]] = []
    metadata: dict[str, str] = {}
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None
    cache_salt: Any = None
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> ResponsesReply:
        toolbox = Toolbox(self.tools)
        conversation = Conversation(
            messages=self._messages(),
            tools=toolbox.functions,
            tool_choice=self._tool_choice(),
            parallel_calls=self.parallel_tool_calls,
            thinking=self.reasoning.effort != "none",
            switches=self.chat_template_kwargs,
        )
        params = model.sampling(
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            cache_salt=self.cache_salt,
            json_schema=self.text.format.as_schema(),
        )
        repeated = {
            "instructions": self.instructions,
            "tools": self.tools,
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "metadata": self.metadata,
            "max_output_tokens": self.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
        }
        request = conversation.request(model, params)
        return ResponsesReply(model, request, toolbox, repeated, streams=self.stream)

    def _messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in objects("input", self.input):
            _add_item(messages, item)
        return messages

    def _tool_choice(self) -> Any:
        if not isinstance(self.tool_choice, dict):
            return self.tool_choice
        choice = Fields(self.tool_choice, "the body", "tool_choice.")
        if (kind := choice.string("type")) not in ("function", "custom"):
            raise choice.error("type", f"must be function or custom, got {quote(kind)}")
        return named_choice(function_name(choice))


def _add_item(messages: list[Json], item: Fields) -> None:
    """A thought, a text and calls are items of their own here, but one turn to the model."""
    match item.string("type", "message"):
        case "message" if item.string("role") != "assistant":
            text = text_of(item, "content", _TEXT)
            messages.append({"role": item.string("role"), "content": text})
        case "message":
            _assistant_turn(messages, for_text=True)["content"] += text_of(item, "content", _TEXT)
        case "reasoning":
            if thought := text_of(item, "content", _TEXT) or text_of(item, "summary", _TEXT):
                _assistant_turn(messages, for_text=True)["reasoning"] += thought
        case "function_call" | "custom_tool_call":
            _assistant_turn(messages)["tool_calls"].append(call_of(item))
        case "function_call_output" | "custom_tool_call_output":
            text = text_of(item, "output", _TEXT)
            call_id = item.string("call_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        case "item_reference":
            raise item.error("type", "is item_reference, but nothing is stored; send the item")
        case kind:
            raise item.error("type", f"is {quote(kind)}, which is not supported")


def _assistant_turn(messages: list[Json], *, for_text: bool = False) -> Json:
    """The last turn, or a new one. A turn with calls stays open, so its results can follow it."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (for_text and last["content"] and not last["tool_calls"]):
        messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
    return messages[-1]

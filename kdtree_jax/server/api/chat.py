"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, Literal

from kdtree_jax.decode.setting_checks import require_thinking_budget
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.server.api.body import Section
from kdtree_jax.server.api.conversation import Conversation, past_call
from kdtree_jax.server.api.logprobs import Speller, scored
from kdtree_jax.server.api.openai import ChoicesReply, SamplingBody
from kdtree_jax.server.api.prompt_logprobs import prompt_logprobs, require_few_scores
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.choice import Update
from kdtree_jax.server.model import REASONING_FIELDS, ServedModel
from kdtree_jax.text.transcript import Piece

# Only "none" changes anything, since these models think or do not.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(Section):
    """Moonshot's switch."""

    IGNORED = {"effort"}

    type: Literal["enabled", "disabled"] = "enabled"
    keep: Literal["all"] | None = None
    budget_tokens: int | None = None  # Anthropic's, which gateways pass on


class ChatBody(SamplingBody):
    IGNORED = SamplingBody.IGNORED | {"prediction", "verbosity"}
    NEUTRAL = SamplingBody.NEUTRAL | {
        "modalities": [["text"]],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "echo": [False],
        "add_special_tokens": [False],
        "include_reasoning": [True],
        "separate_reasoning": [True],
        "stream_reasoning": [True],
    }

    messages: list[Any]
    max_tokens: Any = None
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # vLLM's clients turn it off to continue a turn

    def prepare(self, model: ServedModel) -> "ChatReply":
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs to be true")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise UserError("add_generation_prompt can be false only with continue_final_message")
        limit = self.max_completion_tokens
        request = self._conversation().request(
            model,
            **self.settings() | {"thinking_token_budget": self._thinking_budget()},
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        if self.prompt_logprobs is not None:
            require_few_scores([request], self.prompt_logprobs)
        return ChatReply(model, [request], self)

    def _thinking_budget(self) -> int | None:
        if self.thinking is None or self.thinking.budget_tokens is None:
            return self.thinking_token_budget
        if self.thinking_token_budget not in (None, self.thinking.budget_tokens):
            raise UserError("thinking.budget_tokens and thinking_token_budget differ; give one")
        return require_thinking_budget(self.thinking.budget_tokens, "thinking.budget_tokens")

    def _conversation(self) -> Conversation:
        for index, tool in enumerate(self.tools or ()):
            if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "function"):
                raise UserError(f"tool {index} has the type {quote(kind)}; only functions work")
        thinking = self.thinking or Thinking()
        thinks = thinking.type == "enabled" and self.reasoning_effort != "none"
        keeps = {"preserve_thinking": True} if thinking.keep else {}
        return Conversation(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_calls=self.parallel_tool_calls,
            thinking=thinks if self.thinking or self.reasoning_effort else None,
            switches=keeps | self.chat_template_kwargs,
            continues=self.continue_final_message,
        )


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, requests: list[Request], body: ChatBody) -> None:
        super().__init__(model, requests, body)
        self._speller = Speller(model.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._calls_sent = [0] * len(self.choices)
        # Some agents print a delta's reasoning once for each name that it has.
        self._reasoning_fields = (model.reasoning_field,) if self.streams else REASONING_FIELDS

    def opening_events(self) -> Iterator[Json]:
        """The role has a chunk to itself: the openai package counts a first one's scores twice."""
        for choice in self.choices:
            [chunk] = super().events(Update(choice, Piece(), slice(0), True, None))
            if choice.index:
                chunk.pop("prompt_token_ids", None)  # all choices have the same
            yield chunk

    def events(self, update: Update) -> Iterator[Json]:
        return super().events(update._replace(is_first=False))

    def whole(self, updates: list[Update]) -> Json:
        whole = super().whole(updates)
        output = self.choices[0].output
        params = output.request.params
        if params.prompt_logprobs:
            scores = prompt_logprobs(output, self._speller, params.prompt_top_logprobs)
            whole["prompt_logprobs"] = scores
        return whole

    def no_content(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def content(self, update: Update) -> Json | None:
        if not (any(update.piece) or self.must_send(update)):
            return None
        output = update.choice.output
        logprobs = None
        if output.request.params.logprobs:
            tokens = scored(output.token_ids, output.scores, update.tokens)
            logprobs = self._speller.for_chat(tokens)
        return {"delta" if self.streams else "message": self._message(update), "logprobs": logprobs}

    def chunk(self, choices: list[Any], *, is_first: bool = False) -> Json:
        chunk = super().chunk(choices)
        if self.gives_ids and is_first:
            chunk["prompt_token_ids"] = self.choices[0].request.prompt_ids
        return chunk

    def _message(self, update: Update) -> Json:
        reasoning, text, calls = update.piece
        message: Json = {"role": "assistant", "content": text} if update.is_first else {}
        if text:
            message["content"] = text
        if reasoning:
            message |= dict.fromkeys(self._reasoning_fields, reasoning)
        if calls:
            message["tool_calls"] = [past_call(c.id, c.name, c.arguments) for c in calls]
        if self.streams:
            for call in message.get("tool_calls", ()):
                call["index"] = self._calls_sent[update.choice.index]
                self._calls_sent[update.choice.index] += 1
        elif calls and not text:
            message["content"] = None
        return message

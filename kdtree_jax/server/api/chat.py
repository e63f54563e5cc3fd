"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, Literal

from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.server.api.body import Section
from kdtree_jax.server.api.conversation import Conversation, past_call
from kdtree_jax.server.api.logprobs import Speller, scored
from kdtree_jax.server.api.openai import ChoicesReply, SamplingBody
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.choice import Update
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.transcript import Piece

# Only "none" changes anything, since these models think or do not.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(Section):
    """Moonshot's switch."""

    IGNORED = {"budget_tokens"}

    type: Literal["enabled", "disabled"] = "enabled"
    keep: Literal["all"] | None = None


class ChatBody(SamplingBody):
    IGNORED = SamplingBody.IGNORED | {"prediction"}
    NEUTRAL = SamplingBody.NEUTRAL | {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
        "echo": [False],
        "add_generation_prompt": [True],
        "continue_final_message": [False],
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

    def prepare(self, model: ServedModel) -> "ChatReply":
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs to be true")
        limit = self.max_completion_tokens
        params = self.sampling(
            model,
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return ChatReply(model, [self._conversation().request(model, params)], self)

    def _conversation(self) -> Conversation:
        for index, tool in enumerate(self.tools or ()):
            if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "function"):
                raise UserError(f"tool {index} has the type {quote(kind)}; only functions work")
        thinking = self.thinking or Thinking()
        keeps = {"preserve_thinking": True} if thinking.keep else {}
        return Conversation(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_calls=self.parallel_tool_calls,
            thinking=thinking.type == "enabled" and self.reasoning_effort != "none",
            switches=keeps | self.chat_template_kwargs,
        )


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, requests: list[Request], body: ChatBody) -> None:
        super().__init__(model, requests, body)
        self._speller = Speller(model.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._calls_sent = [0] * len(self.choices)

    def events(self, update: Update) -> Iterator[Json]:
        """The role has a chunk to itself: the openai package counts a first one's scores twice."""
        if update.is_first:
            yield from super().events(Update(update.choice, Piece(), slice(0), True, None))
        yield from super().events(update._replace(is_first=False))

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

    def heartbeat(self) -> str:
        """Not a comment, on which some clients fail."""
        waiting = [each.index for each in self.choices if each.started and not each.finished]
        if not waiting:
            return ""
        return self.encode(self.chunk([{"index": waiting[0], "delta": {}, "finish_reason": None}]))

    def _message(self, update: Update) -> Json:
        reasoning, text, calls = update.piece
        message: Json = {"role": "assistant", "content": text} if update.is_first else {}
        if text:
            message["content"] = text
        if reasoning:  # vLLM's name, and Moonshot's and SGLang's
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [past_call(c.id, c.name, c.arguments) for c in calls]
        if self.streams:
            for call in message.get("tool_calls", ()):
                call["index"] = self._calls_sent[update.choice.index]
                self._calls_sent[update.choice.index] += 1
        elif calls and not text:
            message["content"] = None
        return message

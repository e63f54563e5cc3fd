"""What OpenAI's chat and text completions share."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from kdtree_jax.decode.setting_checks import MAX_TOP_LOGPROBS
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.server.api.body import Body, Section
from kdtree_jax.server.api.reply import Json, Reply, to_json, weight_versions
from kdtree_jax.server.choice import Update, Usage
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.grammar.response_format import schema_of

MAX_N = 128
MAX_REPEATED = 1_000_000  # ids and scores of a prompt, summed over its samples after the first
LABELS = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "request_id", "rid"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# SGLang's and vLLM's fields that their routers add to every request.
ROUTERS_DEFAULTS: dict[str, list[Any]] = {"priority": [0], "return_hidden_states": [False]}
_SAME_NAMES = {
    *("temperature", "top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "cache_salt"),
    *("truncate_prompt_tokens", "thinking_token_budget"),
}


class StreamOptions(Section):
    IGNORED = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Section):
    """vLLM's."""

    json_schema: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None


class SamplingBody(Body):
    """`SamplingParams` checks the values of the fields that are `Any` here."""

    IGNORED = LABELS
    NEUTRAL = ROUTERS_DEFAULTS | {
        "best_of": [1],
        "use_beam_search": [False],
        "length_penalty": [1],
        "truncation_side": ["left"],
        "skip_special_tokens": [False, True],
        "spaces_between_special_tokens": [False, True],
        "bad_words": [[]],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Any = 1
    seed: int | None = None
    stop: Any = None
    temperature: Any = None
    top_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    response_format: Any = None

    # vLLM's, and SGLang's `regex` and `no_stop_trim`:
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    min_tokens: Any = None
    stop_token_ids: Any = None
    ignore_eos: Any = None
    cache_salt: Any = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    regex: str | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: Any = None
    thinking_token_budget: Any = None
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def settings(self) -> Json:
        """Arguments of `ServedModel.sampling`."""
        return {
            **{name: getattr(self, name) for name in _SAME_NAMES},
            **self._constraint(),
            "n": require_int("n", self.n, 1, MAX_N),
            "seed": self._seed(),
            "stop": None if self.stop == "" else self.stop,
            "include_stop_str_in_output": self.include_stop_str_in_output or self.no_stop_trim,
            "prompt_logprobs": self._prompt_alternatives(),
        }

    def _prompt_alternatives(self) -> int | None:
        if self.prompt_logprobs is None:
            return None
        if self.stream:
            raise UserError("prompt_logprobs cannot be streamed; leave out stream")
        return require_int("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)

    def _seed(self) -> int | None:
        """OpenAI's seeds are signed, and vLLM takes -1 for none."""
        if self.seed is None or self.seed == -1:
            return None
        return require_int("seed", self.seed, -(2**63), 2**64 - 1) % 2**64

    def _constraint(self) -> Json:
        offers = [
            ("json_schema", schema_of(self.response_format)),
            ("json_schema", self.structured_outputs.json_schema),
            ("regex", self.structured_outputs.regex),
            ("regex", self.regex),
            ("choice", self.structured_outputs.choice),
        ]
        given = [(name, value) for name, value in offers if value is not None]
        if len(given) > 1:
            raise UserError("give only one of response_format, structured_outputs and regex")
        return dict(given)


def limit_repeats(requests: list[Request], values_a_token: int) -> None:
    """For a reply that gives each prompt again with each of its samples."""
    repeats = sum(len(request.prompt_ids) * (request.params.n - 1) for request in requests)
    if (count := repeats * values_a_token) > MAX_REPEATED:
        raise UserError(
            f"the reply would repeat {count:,} ids and scores of the prompt for its samples, and "
            f"the limit is {MAX_REPEATED:,}; lower n, or leave out echo and return_token_ids"
        )


class ChoicesReply(Reply):
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: ServedModel, requests: list[Request], body: SamplingBody) -> None:
        super().__init__(model, requests, streams=body.stream)
        self.gives_ids = body.return_token_ids or model.tokenizer is None
        self._options = body.stream_options
        self._head = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": self.created,
            "model": model.name,
        }

    @abstractmethod
    def content(self, update: Update) -> Json | None:
        """A choice's own fields, or None if they would say nothing."""

    @abstractmethod
    def no_content(self) -> Json:
        """A choice's own fields in a chunk that adds nothing."""

    def events(self, update: Update) -> Iterator[Json]:
        if (choice := self._choice(update)) is not None:
            yield self._stream_chunk(choice, is_first=update.is_first)

    def empty_chunk(self) -> Json:
        index = next((choice.index for choice in self.choices if not choice.finished), 0)
        choice = {"index": index, **self.no_content(), "finish_reason": None}
        return self._stream_chunk(choice | ({"token_ids": []} if self.gives_ids else {}))

    def heartbeat(self) -> str:
        is_over = all(choice.finished for choice in self.choices)
        return "" if is_over else self.encode(self.empty_chunk())

    def chunk(self, choices: list[Any], *, is_first: bool = False) -> Json:
        return {**self._head, "choices": choices}

    def encode(self, event: Json) -> str:
        return f"data: {to_json(event)}\n\n"

    def ending(self) -> str:
        # Some clients fail on a chunk without choices, so only those that ask get one.
        usage = self._options.include_usage and self.chunk([]) | {"usage": self._usage()}
        return (self.encode(usage) if usage else "") + "data: [DONE]\n\n"

    def failure(self, error: HttpError) -> str:
        return self.encode(error.as_openai()) + "data: [DONE]\n\n"

    def whole(self, updates: list[Update]) -> Json:
        choices = list(map(self._choice, updates))
        # SGLang's place for it.
        metadata = {"weight_version": self.choices[0].output.weight_versions[-1].version}
        return self.chunk(choices, is_first=True) | {"usage": self._usage(), "metadata": metadata}

    def _stream_chunk(self, choice: Json, *, is_first: bool = False) -> Json:
        chunk = self.chunk([choice], is_first=is_first)
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _choice(self, update: Update) -> Json | None:
        if (content := self.content(update)) is None:
            return None
        choice = {"index": update.choice.index, **content, "finish_reason": update.finish_reason}
        if self.gives_ids:
            choice["token_ids"] = update.choice.output.token_ids[update.tokens]
        if update.finish_reason is not None:
            choice["weight_versions"] = weight_versions(update.choice)
        return choice

    def must_send(self, update: Update) -> bool:
        """Whether a chunk is due, even if it has no text."""
        return bool(update.is_first or update.finish_reason or self.gives_ids or self.is_bulky)

    def _usage(self) -> Json:
        usage = Usage.of(self.choices)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

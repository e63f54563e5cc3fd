"""What a finished request returns."""

from dataclasses import dataclass, field

from kdtree_jax.text.tools.calls import ToolCall


@dataclass(frozen=True)
class Stats:
    """Rates leave out compile time. In a batch, a request is charged each whole round it is in."""

    rounds: int  # verify passes; the first token comes from prefill
    acceptance_length: float | None  # tokens a round, or None with no round
    prompt_tps: float
    generation_tps: float | None
    compile_seconds: float  # from the start of the call until this completion
    kernel_backend: dict[str, str]  # for each op
    cached_tokens: int = 0  # of the prompt, that were not computed
    preemptions: int = 0  # times that it gave up its slot and pages, and resumed later
    plain_rounds: int = 0  # those of `rounds` that had no tree


@dataclass(frozen=True)
class WeightSpan:
    """The target's weights of this version chose `token_ids[start:end]`."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class Completion:
    text: str | None  # None if the model has no tokenizer
    token_ids: list[int]  # new tokens only; a stop token is the last id, but is not in `text`
    finish_reason: str  # "stop", "length", "tool_calls" or "abort"
    logprobs: list[float] | None  # if asked for: the target's, one an id, before any setting
    reasoning: str | None  # from a chat with thinking on
    stats: Stats
    tool_calls: list[ToolCall] = field(default_factory=list)  # from a chat with tools
    top_logprobs: list[dict[int, float]] | None = None  # for each id, the likeliest first
    # One for each prompt token. The first is None, since nothing predicts it.
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    # More than one if the weights were updated while it was paused.
    weight_versions: list[WeightSpan] = field(default_factory=list)


# A request's own failure is a result too, so that it costs no other.
Result = Completion | BaseException

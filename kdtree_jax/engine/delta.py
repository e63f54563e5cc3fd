"""What the engine sends back for a request, once for each step that changes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kdtree_jax.decode.round import RoundResult
from kdtree_jax.layers.embed_head import Scores


class NonFiniteLogitsError(FloatingPointError):
    """The target's logits were NaN or infinite, so it chose no token."""

    completions: list[Any]  # from `LLM.generate`: one for each prompt, or None where it failed


class Delta(NamedTuple):
    request: int  # its index, in the order of its call
    token_ids: Sequence[int] = ()
    scores: Scores | None = None  # of those tokens, if asked for. Its arrays are numpy's
    prompt_scores: Scores | None = None  # of the prompt's next few tokens, from its second on
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    error: BaseException | None = None
    weight_version: str = ""  # of the target that chose the tokens

    from_round: bool = False  # a request's first token comes from prefill
    budget: int = 0
    drafts: int = 0  # that were verified. A tree may be smaller than its budget
    round_seconds: float = 0.0
    tree: RoundResult | None = None  # if the engine was made to keep it

    # Of the request so far:
    scheduled_at: float | None = None  # when its prefill began, by `time.monotonic`
    prefill_seconds: float = 0.0
    cached_tokens: int = 0
    preemptions: int = 0

    @classmethod
    def failed(cls, index: int, error: BaseException) -> "Delta":
        return cls(index, finish_reason="error", error=error)

"""One prompt on its way through the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Sequence:
    prompt_ids: list[int]
    params: Any  # a SamplingParams; not imported, so that scheduling needs no JAX
    pages_needed: int
    seed: int = 0
    # Called after new tokens arrive. It may cut the output short and finish the request.
    on_tokens: Callable[["Sequence"], None] | None = None
    pages: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None
    rounds: int = 0
    prefill_seconds: float = 0.0
    round_seconds: float = 0.0

    def abort(self, error: Exception | None = None) -> None:
        """Safe from any thread or finaliser: the engine frees its slot at its next step."""
        if self.finish_reason is None:
            self.error, self.finish_reason = error, "abort"

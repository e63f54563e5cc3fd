"""Prints completions, as a stream of text or as JSON."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kdtree_jax.cli.command import note, say
from kdtree_jax.client.completion import Completion, Result
from kdtree_jax.text.transcript import Piece

FORMAT_VERSION = 1  # of --json
_OPTIONAL = "tool_calls", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"


def print_stream(events: Iterable[Piece | Completion], *, auto: bool) -> Completion:
    """Prints each sample's answer on stdout, and its reasoning and statistics on stderr."""
    reasoning_is_open = False
    for event in events:
        if isinstance(event, Completion):
            completion = event
            reasoning_is_open = False
            _print_ending(completion, auto)
            continue
        reasoning_is_open |= bool(event.reasoning)
        note(event.reasoning, end="\n" if reasoning_is_open and event.text else "")
        reasoning_is_open &= not event.text
        say(event.text, end="")
    return completion


def _print_ending(completion: Completion, auto: bool) -> None:
    say(",".join(map(str, completion.token_ids)) if completion.text is None else "")
    for name in "prompt_logprobs", "prompt_top_logprobs", "logprobs", "top_logprobs":
        if (scores := getattr(completion, name)) is not None:
            note(f"{name}: " + " ".join(map(_score_text, scores)))

    stats = completion.stats
    summary = f"{len(completion.token_ids)} tokens ({completion.finish_reason})"
    if stats.rounds:
        summary += (
            f" in {stats.rounds} rounds, acceptance length {stats.acceptance_length:.2f},"
            f" {stats.generation_tps:.0f} tokens/s"
        )
    if auto and stats.plain_rounds:
        summary += (
            f"; {stats.plain_rounds} rounds were plain, as --tree-budget auto was timing them"
            " or found them faster here"
        )
    elif stats.plain_rounds:
        summary += "; all rounds were plain, as --tree-budget is 0"
    if stats.cached_tokens:
        summary += f"; {stats.cached_tokens} prompt tokens were cached"
    note(
        f"{summary}; prompt {stats.prompt_tps:.0f} tokens/s; compile {stats.compile_seconds:.1f} s"
    )
    note("kernels: " + ", ".join(f"{op}={name}" for op, name in stats.kernel_backend.items()))


def _score_text(score: float | dict[int, float] | None) -> str:
    if isinstance(score, dict):
        return "{" + ", ".join(f"{key}: {value:.4f}" for key, value in score.items()) + "}"
    return "-" if score is None else f"{score:.4f}"


def json_line(completion: Completion) -> str:
    return json.dumps(finite({"format_version": FORMAT_VERSION, **as_record(completion)}))


def as_record(result: Result) -> dict[str, Any]:
    if isinstance(result, BaseException):
        return {"error": str(result)}
    record = asdict(result)
    del record["weight_versions"]  # a command never changes the weights
    return {key: value for key, value in record.items() if value or key not in _OPTIONAL}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Writes completions: as a stream of text, as JSON, or to a file that a later run can finish."""

import fcntl
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax

from kdtree_jax.cli.command import note, say
from kdtree_jax.client.client import Result
from kdtree_jax.client.completion import Completion
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import parse_json
from kdtree_jax.text.transcript import Piece

FORMAT_VERSION = 1
_LINE_START = b'{"format_version": '
_OPTIONAL = "tool_calls", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"

Labels = Mapping[str, Any]  # what a result repeats of its entry: `id`, and `extra` if it has any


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
    return _line(_record(completion))


def batch_line(index: int, labels: Labels, request: Request, samples: list[Result]) -> str:
    """The first sample's fields stand at the top, so that a reader of one sample still works."""
    line = {"index": index, **labels, "request_hash": _request_hash(request)}
    records = [_record(sample) for sample in samples]
    error = first_error(samples)
    line |= records[0] if error is None else _record(error)
    return _line(line | {"samples": records} if len(records) > 1 else line)


def first_error(samples: list[Result]) -> BaseException | None:
    return next((sample for sample in samples if isinstance(sample, BaseException)), None)


def _record(result: Result) -> dict[str, Any]:
    if isinstance(result, BaseException):
        return {"error": str(result)}
    return {key: value for key, value in asdict(result).items() if value or key not in _OPTIONAL}


def _line(record: dict[str, Any]) -> str:
    return json.dumps(_finite({"format_version": FORMAT_VERSION, **record}))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class ResultsFile(NamedTuple):
    write: Callable[[str], None]  # the next line
    done: int = 0  # requests that have a line from an earlier run
    failed: int = 0  # those of them whose line is an error


@contextmanager
def open_results(
    path: Path | None, requests: Sequence[Request], labels: Sequence[Labels], *, resume: bool
) -> Iterator[ResultsFile]:
    if path is None or jax.process_index() != 0:
        yield ResultsFile(say)
        return
    try:
        file = path.open("a+b" if resume else "ab", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is writing {path}") from None
        if path.stat().st_size and not resume:
            raise UserError(f"{path} is not empty; pass --resume to finish it, or name a new file")

        def write(line: str) -> None:
            data = f"{line}\n".encode()
            while data:
                data = data[file.write(data) :]

        earlier = _keep_finished(path, file, requests, labels) if path.stat().st_size else (0, 0)
        yield ResultsFile(write, *earlier)


def _keep_finished(
    path: Path, file: BinaryIO, requests: Sequence[Request], labels: Sequence[Labels]
) -> tuple[int, int]:
    """Counts the whole lines, which must answer the first requests, and the errors among them.

    It drops a torn last line.
    """
    done = failed = size = 0
    with path.open("rb") as lines:
        for line in lines:
            where = f"{path}, line {done + 1}"
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                break
            record = parse_json(line, where)
            if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
                raise UserError(f"{where} is not a result of format version {FORMAT_VERSION}")
            if done == len(requests) or record.get("request_hash") != _request_hash(requests[done]):
                raise UserError(
                    f"{where} answers another prompt or other settings; name a new file"
                )
            for key in ("id", "extra"):
                written, wanted = (_finite(each.get(key)) for each in (record, labels[done]))
                if written != wanted:
                    raise UserError(
                        f"{where} has the {key} {quote(written)}, but its entry now has "
                        f"{quote(wanted)}; name a new file"
                    )
            done += 1
            failed += "error" in record
            size += len(line)
    file.truncate(size)
    return done, failed


def _request_hash(request: Request) -> str:
    # Defaults are left out, so that a setting added by a later release changes no hash.
    defaults = asdict(SamplingParams())
    settings = {
        key: value for key, value in asdict(request.params).items() if value != defaults[key]
    }
    if request.grammar is not None:  # tool_choice shows only here, as does a schema's order
        settings["grammar"] = request.grammar.lark
    asked = json.dumps([request.prompt_ids, settings], sort_keys=True)
    return hashlib.sha256(asked.encode()).hexdigest()[:16]

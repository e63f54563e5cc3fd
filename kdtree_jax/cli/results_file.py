"""A batch's results, in a file that a later run can finish. See docs/formats.md."""

import fcntl
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax

from kdtree_jax.cli.command import say
from kdtree_jax.cli.prompts_entry import KEYS, Entry
from kdtree_jax.cli.results import as_record, finite
from kdtree_jax.client.completion import Result
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields, parse_json
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.fingerprint import short_hash

FORMAT_VERSION = 2
_LINE_START = b'{"format_version": '

Model = dict[str, str]  # a line's `model`


class Job(NamedTuple):
    entry: Entry
    request: Request

    def hash(self) -> str:
        """It covers what the user gave, not the grammar made of that, which releases change."""
        params = self.request.params
        # Defaults are left out, so that a setting added by a later release changes no hash.
        defaults = asdict(SamplingParams())
        settings = {key: value for key, value in asdict(params).items() if value != defaults[key]}
        if self.is_constrained:  # as text, since the order of a schema's keys counts
            settings["constraints"] = json.dumps([params.json_schema, self.entry.call_options])
        if self.request.images:
            settings["images"] = [image.digest for image in self.request.images]
        return short_hash([self.request.prompt_ids, settings])

    @property
    def is_constrained(self) -> bool:
        return self.request.params.constrains_answer or bool(self.entry.call_options)


def describe_model(name: str, blueprint: Blueprint) -> Model:
    """All but its `weights`, which are known once they are loaded. A drafter changes no result."""
    config = [blueprint.target_source.config().values, blueprint.stop_token_ids]
    runtime = blueprint.target.runtime
    cache = {"kv_cache_dtype": runtime.kv_cache_dtype} if runtime.fp8_cache else {}
    return {"name": name, "dtype": runtime.dtype, **cache, "config": short_hash(config)}


class Results:
    """Without a file, the lines go to stdout."""

    def __init__(self, jobs: Sequence[Job], file: BinaryIO | None = None) -> None:
        self._jobs = jobs
        self._file = file
        self.done = 0  # jobs that have a line
        self.failed = 0  # those of them whose line is an error
        self.earlier_model: Fields | None = None  # if an earlier run's lines name theirs

    def require_same(self, model: Model) -> None:
        if (earlier := self.earlier_model) is None:
            return
        written = earlier.string("kv_cache_dtype", "auto")
        if written != model.get("kv_cache_dtype", "auto"):
            raise UserError(
                f"{earlier.file} was written with another kv_cache_dtype, which changes the "
                f"outputs; pass --kv-cache-dtype {written}, or name a new file"
            )
        towers = ["vision"] if "vision" in earlier else []  # a run without a tower used none
        for key in "dtype", "config", "weights", *towers:
            if key in model and (written := earlier.string(key)) != model[key]:
                fix = f"pass --dtype {written}, or " if key == "dtype" else ""
                raise UserError(
                    f"{earlier.file} is from another model: {earlier.string('name')} had the {key} "
                    f"{written}, and {model['name']} has {model[key]}; {fix}name a new file"
                )

    def write(self, model: Model, samples: list[Result]) -> BaseException | None:
        """Writes the next job's line. Returns its first failure, if it has one."""
        job = self._jobs[self.done]
        record = {"format_version": FORMAT_VERSION, "index": self.done, **job.entry.labels}
        record |= {"request_hash": job.hash(), "model": model}
        error = next((sample for sample in samples if isinstance(sample, BaseException)), None)
        if len(samples) == 1 or error is not None:
            record |= as_record(error or samples[0])
        if len(samples) > 1:
            record["samples"] = list(map(as_record, samples))
        line = json.dumps(finite(record))
        if self._file is None:
            say(line)
        else:
            data = f"{line}\n".encode()
            while data:
                data = data[self._file.write(data) :]
        self.done += 1
        self.failed += error is not None
        return error

    def keep_finished(self, path: Path, file: BinaryIO) -> None:
        """Reads an earlier run's lines, which must answer the first jobs. Drops a torn last one."""
        size = 0
        ends_a_line = True
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if _is_torn(line):
                    break
                if line.strip():
                    self._keep(line, f"{path}, line {number}")
                size += len(line)
                ends_a_line = line.endswith(b"\n")
        file.truncate(size)
        if not ends_a_line:
            file.write(b"\n")
        if self.done and self.earlier_model is None:
            warnings.warn(
                f"{path} is of format version 1, so we cannot check that this is the same model, "
                "nor that entries with a schema, a regex or tools are unchanged",
                stacklevel=1,
            )

    def _keep(self, line: bytes, where: str) -> None:
        record = parse_json(line, where)
        version = record.get("format_version") if isinstance(record, dict) else None
        if version not in (1, FORMAT_VERSION):
            raise UserError(f"{where} is not a result of format version 1 or {FORMAT_VERSION}")
        job = self._jobs[self.done] if self.done < len(self._jobs) else None
        if job is None or not _answers(record, job, self.done):
            raise UserError(f"{where} answers another prompt or other settings; name a new file")
        if version == 1:
            record["extra"] = _without_new_settings(record.get("extra"), job)
        for key in "id", "extra":
            written, wanted = (finite(each.get(key)) for each in (record, job.entry.labels))
            if written != wanted:
                raise UserError(
                    f"{where} has the {key} {quote(written)}, but its entry now has "
                    f"{quote(wanted)}; name a new file"
                )
        if version != 1:
            model = Fields(record, where).section("model")
            self.require_same({key: model.string(key) for key in ("name", *model.values)})
            if self.earlier_model is None or "vision" in model:
                self.earlier_model = model
        self.done += 1
        self.failed += "error" in record


def _is_torn(line: bytes) -> bool:
    """Whether it is only the start of one of our lines, as a kill leaves it."""
    if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False  # an editor took its line break


def _answers(record: dict[str, Any], job: Job, index: int) -> bool:
    if record["format_version"] == 1 and job.is_constrained:
        # Its hash covered the text of that release's grammar, which cannot be made again.
        return record.get("request_hash") is not None and record.get("index") == index
    return record.get("request_hash") == job.hash()


def _without_new_settings(extra: Any, job: Job) -> Any:
    """Version 1 passed on fields that are settings now. An equal hash shows that they are idle."""
    if not isinstance(extra, dict):
        return extra
    unchecked = job.is_constrained  # then a field that was set may have been wrongly ignored
    return {k: v for k, v in extra.items() if k not in KEYS or (v and unchecked)} or None


@contextmanager
def open_results(path: Path | None, jobs: Sequence[Job], *, resume: bool) -> Iterator[Results]:
    if path is None or jax.process_index() != 0:
        yield Results(jobs)
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            # On the file itself, so that it holds under any name and leaves no lock file behind.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is writing {path}") from None
        results = Results(jobs, file)
        if path.stat().st_size and not resume:
            raise UserError(f"{path} is not empty; pass --resume to finish it, or name a new file")
        if path.stat().st_size:
            results.keep_finished(path, file)
        yield results

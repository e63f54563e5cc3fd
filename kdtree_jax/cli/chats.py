"""A batch file whose conversations may end with their answers, as a server's logs do."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kdtree_jax.cli import prompts_file
from kdtree_jax.cli.prompts_entry import Entry
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import blaming
from kdtree_jax.loading.fingerprint import short_hash
from kdtree_jax.text.album import Album
from kdtree_jax.text.continuation import is_continued
from kdtree_jax.text.messages import Message, text_messages


class Question(NamedTuple):
    entry: Entry  # without its answer, and with a seed
    answer: Message | None


def read_questions(path: Path, defaults: SamplingParams, seed: int) -> list[Question]:
    """An entry without a seed gets one from `seed` and its place, so that a run can be repeated."""
    questions = []
    for index, entry in enumerate(prompts_file.read(path, defaults)):
        with blaming(entry.where):
            if entry.params.seed is None:
                params = replace(entry.params, seed=int(short_hash([seed, index]), 16))
                entry = replace(entry, params=params)
            questions.append(_without_answer(entry))
    return questions


def _without_answer(entry: Entry) -> Question:
    if entry.kind != "messages":
        return Question(entry, None)
    messages = text_messages(entry.prompt, Album())
    is_open = is_continued(messages, entry.chat_options.get("continue_final_message", False))
    if is_open or len(messages) == 1 or messages[-1]["role"] != "assistant":
        return Question(entry, None)
    return Question(replace(entry, prompt=entry.prompt[:-1]), entry.prompt[-1])


def with_answer(
    question: Question, prompt_ids: list[int], args: argparse.Namespace, config: EngineConfig
) -> tuple[list[int], int]:
    """The ids of a prompt and its given answer, and where that starts.

    A template may print the earlier turns differently once there is an answer, so only the answer's
    own turn is taken from that rendering. Stop tokens show where turns end.
    """
    entry, answer = question
    assert answer is not None
    options: dict[str, Any] = entry.chat_options | {"tool_choice": None}
    # An open turn keeps its reasoning, which some templates drop. One with calls cannot be open.
    options["continue_final_message"] = "tool_calls" not in text_messages([answer])[0]
    whole = replace(entry, prompt=[*entry.prompt, answer], params=SamplingParams(max_tokens=1))
    ids = replace(whole, chat_options=options).request(args, config).prompt_ids

    def turn_starts(ids: list[int]) -> list[int]:
        stops = config.blueprint.stop_token_ids
        return [0, *(index + 1 for index, token in enumerate(ids) if token in stops)]

    earlier = turn_starts(prompt_ids)
    start, end, *_ = [*turn_starts(ids)[len(earlier) - 1 :], len(ids), len(ids)]
    tokens = prompt_ids[: earlier[-1]] + ids[start:end]
    differs = [ours != theirs for ours, theirs in zip(tokens, prompt_ids, strict=False)]
    return tokens, [*differs, True].index(True)

"""A batch file's entries as chats, with the target's own answers where they have none."""

import argparse
import json
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from kdtree_jax.cli.chats import Question, with_answer
from kdtree_jax.cli.command import note
from kdtree_jax.cli.results_file import Job, Model, Results
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import UserError, blaming
from kdtree_jax.loading.fingerprint import short_hash
from kdtree_jax.training.batches import Chat


class Entries(NamedTuple):
    answered: list[Chat]
    unanswered: list[Job]

    @classmethod
    def check(
        cls, questions: list[Question], args: argparse.Namespace, config: EngineConfig
    ) -> "Entries":
        """An answer that the target writes is cut where its chat would outgrow a batch."""
        entries = cls([], [])
        prompts = set()
        for question in questions:
            entry = question.entry
            request = entry.request(args, config)
            ids = request.prompt_ids
            prompts.add(short_hash(ids))
            if question.answer is not None:
                ids, answer_start = with_answer(question, ids, args, config)
                entries.answered.append(Chat(np.array(ids, np.int32), answer_start))
            with blaming(entry.where):
                if request.images:
                    raise UserError("training takes no images; leave this chat out")
                room = args.batch_tokens - len(ids)
                if room < (1 if question.answer is None else 0):
                    raise UserError(
                        f"the chat has {len(ids):,} tokens, which is too long for --batch-tokens "
                        f"{args.batch_tokens}; raise that, or shorten it"
                    )
                if question.answer is None:
                    params = replace(entry.params, max_tokens=min(entry.params.max_tokens, room))
                    entries.unanswered.append(Job(entry, request._replace(params=params)))
        if len(prompts) < 2:
            raise UserError(f"{args.chats} needs two different prompts, since one is held out")
        return entries

    def hash(self) -> str:
        answered = [short_hash([chat.tokens.tolist(), chat.answer_start]) for chat in self.answered]
        return short_hash([answered, [job.hash() for job in self.unanswered]])


def write_answers(
    jobs: list[Job], results: Results, model: Model, config: EngineConfig, weights: Weights
) -> None:
    """Those that `results` lacks."""
    if not (left := jobs[results.done :]):
        return
    client = EngineClient(config, weights=weights)
    try:
        pending = client.results(job.request for job in left)
        for entry, request in tqdm(left, "Answering", len(jobs), initial=results.done, unit="chat"):
            if error := results.write(model, list(islice(pending, request.params.n))):
                note(f"warning: {entry.where} is left out: {error}")
    finally:
        client.close()  # its cache fills the device


def read_answers(jobs: list[Job], path: Path) -> list[Chat]:
    chats = []
    with path.open("rb") as lines:
        for job, record in zip(jobs, map(json.loads, filter(bytes.strip, lines)), strict=True):
            prompt = job.request.prompt_ids
            for sample in record.get("samples", [record]):
                if "error" not in sample:
                    chats.append(
                        Chat(np.array(prompt + sample["token_ids"], np.int32), len(prompt))
                    )
    return chats

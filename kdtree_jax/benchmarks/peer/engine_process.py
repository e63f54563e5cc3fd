"""An engine in a process of its own, since vLLM's packages conflict with ours.

It gets its `Setup` as an argument, and speaks in lines of JSON:

    to it                                      from it
                                               {"ready": its name and version}
    {"requests": [[prompt, tokens, settings]]} {"started": time}
    {"experts_of": tokens in a round}          {"experts": that one layer read in such a round}
                                               {"at": time, "steps": [[request, token ids, ended]]}

Requests are numbered from 0. Times are its own, so they leave out the pipes.
"""

import json
import subprocess
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from kdtree_jax.errors import MachineError


class Setup(NamedTuple):
    target: str
    drafter: str
    budget: int
    pool_tokens: int
    max_model_len: int = 66_560
    max_num_seqs: int = 32


class Step(NamedTuple):
    """What one prefill or round gave one request."""

    at: float
    request: int
    token_ids: list[int]
    ended: bool


class EngineProcess:
    def __init__(self, command: list[str], setup: Setup) -> None:
        arguments = [*command, json.dumps(setup._asdict())]
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True)
        self._steps = deque[Step]()
        self._submitted = 0

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def wait_until_ready(self) -> str:
        return self._receive("ready")

    def submit(
        self, prompts: list[list[int]], lengths: list[int], settings: dict[str, float]
    ) -> tuple[float, range]:
        """When the engine got the requests, and their numbers."""
        requests = [(*each, settings) for each in zip(prompts, lengths, strict=True)]
        self._send(requests=requests)
        first = self._submitted
        self._submitted += len(requests)
        return self._receive("started"), range(first, self._submitted)

    def count_experts(self, tokens: int) -> int:
        """Ask while rounds of that many tokens are running."""
        self._send(experts_of=tokens)
        return self._receive("experts")

    def next_step(self) -> Step:
        while not self._steps:
            self._read()
        return self._steps.popleft()

    def _send(self, **message: Any) -> None:
        with suppress(BrokenPipeError):  # the next read reports it
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _receive(self, kind: str) -> Any:
        while kind not in (message := self._read()):
            pass
        return message[kind]

    def _read(self) -> dict[str, Any]:
        if not (line := self._process.stdout.readline()):
            raise MachineError("an engine's process has ended; its error is above")
        message = json.loads(line)
        self._steps += (Step(message["at"], *step) for step in message.get("steps", ()))
        return message

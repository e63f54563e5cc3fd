"""Made-up requests, and their times as a caller sees them."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import require_int

_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding


class Traffic:
    def __init__(
        self, client: EngineClient, config: EngineConfig, *, shrink: int, repeats: int
    ) -> None:
        self.client = client
        self.config = config
        self.repeats = require_int("--repeats", repeats, 1)
        self._shrink = require_int("--shrink", shrink, 1)
        self._random = random.Random(0)

    def length(self, tokens: int) -> int:
        return max(tokens // self._shrink, 2)

    def text(self, tokens: int) -> list[int]:
        """New ids for every call, so nothing is cached by chance."""
        ids = range(min(_TOKEN_IDS, self.config.blueprint.target.config.vocab_size))
        return self._random.choices(ids, k=self.length(tokens))

    def request(self, prompt_ids: list[int], max_tokens: int = 1, **settings: Any) -> Request:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)
        return self.config.inputs.request(prompt_ids, params)

    def timed(self, requests: Sequence[Request]) -> tuple[float, list[Completion]]:
        """From submission to the last completion, without compile time."""
        start = time.perf_counter() - self.client.compile_seconds
        completions = list(self.client.complete(requests))
        return time.perf_counter() - self.client.compile_seconds - start, completions

    def median_ms(
        self, tokens: int, prompts: int = 1, prefix: Sequence[int] = (), **settings: Any
    ) -> float:
        """Until each of some prompts, all sent at once, has its first token."""

        def seconds() -> float:
            requests = [
                self.request([*prefix, *self.text(tokens)], **settings) for _ in range(prompts)
            ]
            return self.timed(requests)[0]

        return 1e3 * statistics.median(seconds() for _ in range(self.repeats))

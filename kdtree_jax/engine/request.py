"""What callers ask of the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams


class Request(NamedTuple):
    """What to generate, already checked against the model."""

    prompt_ids: list[int]
    params: SamplingParams
    chat: bool = False  # whether a chat template made the prompt
    tools: tuple[Mapping[str, Any], ...] = ()  # those that the prompt declares, in OpenAI's form

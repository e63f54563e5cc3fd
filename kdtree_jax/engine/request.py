"""What callers ask of the engine."""

from typing import NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams


class Request(NamedTuple):
    """What to generate, already checked against the model."""

    prompt_ids: list[int]
    params: SamplingParams
    chat: bool = False  # whether a chat template made the prompt

"""What callers ask of the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.text.grammar.grammar import Grammar


class Request(NamedTuple):
    """What to generate, already checked against the model."""

    prompt_ids: list[int]
    params: SamplingParams
    chat: bool = False  # whether a chat template made the prompt
    tools: tuple[Mapping[str, Any], ...] = ()  # those that the prompt declares, in OpenAI's form
    sample: int = 0  # which of its prompt's samples this is
    grammar: Grammar | None = None  # from its schema, its regex and its tools
    images: tuple[PromptImage, ...] = ()  # in the prompt's order

    def samples(self) -> list["Request"]:
        """What goes to the engine: a request for each of the `n` samples, in order."""
        indices = range(self.params.n)
        return [self._replace(params=self.params.sample(i), sample=i) for i in indices]

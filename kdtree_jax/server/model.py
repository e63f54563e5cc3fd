"""The model as requests see it: its names, its text, and its default sampling."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.server.errors import HttpError
from kdtree_jax.text import Tokenizer

_FROM_THE_CHECKPOINT = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # requests may use any, and replies have the first
    inputs: InputProcessor
    defaults: dict[str, Any]  # arguments of SamplingParams
    created: int

    @classmethod
    def read(cls, config: EngineConfig, names: Sequence[str]) -> "ServedModel":
        path = config.blueprint.target_source.folder / "generation_config.json"
        generation = Fields.read(path, optional=True)
        given = {key: generation.values[key] for key in _FROM_THE_CHECKPOINT if key in generation}
        defaults: dict[str, Any] = {"temperature": 1.0} | given  # as OpenAI's
        if not generation.boolean("do_sample", True):
            defaults["temperature"] = 0.0
        try:
            SamplingParams(**defaults)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return cls(tuple(names), config.inputs, defaults, int(time.time()))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.inputs.blueprint.tokenizer

    def check_name(self, name: str | None) -> None:
        """A request may leave the name out."""
        if name and name not in self.names:
            problem = f"the model {quote(name)} is not served here; ask for {quote(self.name)}"
            raise HttpError(404, problem, "model_not_found")

    def require_template(self) -> Tokenizer:
        if self.tokenizer is None or not self.tokenizer.has_chat_template:
            raise UserError(f"the model {self.name} has no chat template; use /v1/completions")
        return self.tokenizer

    def sampling(self, *, max_tokens: int | None, **settings: Any) -> SamplingParams:
        """A setting that is None takes its default."""
        given = {name: value for name, value in settings.items() if value is not None}
        return SamplingParams(max_tokens=max_tokens, **self.defaults | given)

    def card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "kdtree-jax",
            "max_model_len": self.inputs.max_model_len,
        }

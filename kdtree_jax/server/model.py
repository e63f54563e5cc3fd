"""The model as requests see it: its names, its text, and its default sampling."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.errors import UserError, blaming, quote, require_choice
from kdtree_jax.fields import Fields
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.server.errors import HttpError
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.chat import template_switches
from kdtree_jax.text.parts import as_json

REASONING_FIELDS = "reasoning_content", "reasoning"  # Moonshot's and SGLang's name, and vLLM's
_FROM_THE_CHECKPOINT = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
# Default sampling, with thinking and without.
_OPENAI = {True: {"temperature": 1.0}, False: {"temperature": 1.0}}
_MOONSHOT = {True: {"temperature": 1.0, "top_p": 0.95}, False: {"temperature": 0.6, "top_p": 0.95}}


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # requests may use any, and replies have the first
    inputs: InputProcessor
    defaults: dict[bool, dict[str, Any]]  # arguments of SamplingParams, by whether it thinks
    created: int
    reasoning_field: str  # its name in a chat's stream
    takes_any_name: bool
    template_defaults: dict[str, Any]  # chat_template_kwargs, without the thinking switches
    thinks: bool | None  # in a request that does not say. None leaves that to its protocol
    max_text: int | None = None  # in characters, for a body that has used the room for images

    @classmethod
    def read(
        cls,
        config: EngineConfig,
        names: Sequence[str],
        reasoning_field: str = REASONING_FIELDS[0],
        *,
        takes_any_name: bool = False,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> "ServedModel":
        require_choice("--reasoning-field", reasoning_field, REASONING_FIELDS)
        with blaming("--default-chat-template-kwargs"):
            switches, thinks = _split_switches(config.blueprint.tokenizer, template_defaults or {})
        return cls(
            names=tuple(names),
            inputs=replace(config.inputs, opens_paths=False),
            defaults=_read_defaults(config.blueprint),
            created=int(time.time()),
            reasoning_field=reasoning_field,
            takes_any_name=takes_any_name,
            template_defaults=switches,
            thinks=thinks,
        )

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.inputs.blueprint.tokenizer

    def for_request(self, tenant: str | None, max_text: int | None) -> "ServedModel":
        return replace(self, inputs=replace(self.inputs, tenant=tenant), max_text=max_text)

    def check_text(self, *texts: Any) -> None:
        """Base64 passes for an image while a body arrives. As text, it would all be tokenized."""
        if self.max_text is not None and len(as_json(texts)) > self.max_text:
            limit = f"{self.max_text:,} bytes (--max-body-bytes)"
            raise HttpError(413, f"the body is over {limit} without its images")

    def check_name(self, name: str | None) -> None:
        """A request may leave the name out."""
        if name and name not in self.names and not self.takes_any_name:
            problem = f"the model {quote(name)} is not served here; ask for {quote(self.name)}"
            raise HttpError(404, problem, "model_not_found")

    def require_template(self) -> Tokenizer:
        if self.tokenizer is None or not self.tokenizer.has_chat_template:
            raise UserError(f"the model {self.name} has no chat template; use /v1/completions")
        return self.tokenizer

    def sampling(
        self, *, max_tokens: int | None, thinking: bool = True, **settings: Any
    ) -> SamplingParams:
        """A setting that is None takes its default."""
        given = {name: value for name, value in settings.items() if value is not None}
        return SamplingParams(max_tokens=max_tokens, **self.defaults[thinking] | given)

    def card(self, name: str) -> dict[str, Any]:
        """OpenAI's and Anthropic's clients ask the same route, so it has the fields of both."""
        return {
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "kdtree-jax",
            "max_model_len": self.inputs.max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self.inputs.max_model_len,
        }


def _split_switches(
    tokenizer: Tokenizer | None, given: Mapping[str, Any]
) -> tuple[dict[str, Any], bool | None]:
    """Thinking is kept apart from the other variables, since each protocol has its own switch."""
    switches = template_switches(True, given)
    thinks = switches.pop("thinking") & switches.pop("enable_thinking")
    if given and (tokenizer is None or not tokenizer.has_chat_template):
        raise UserError("the model has no chat template; give one with --chat-template")
    if not thinks and tokenizer is not None and tokenizer.always_thinks:
        raise UserError("this model's chat template cannot turn thinking off")
    says_nothing = given.get("thinking") is None and given.get("enable_thinking") is None
    return switches, None if says_nothing else thinks


def _read_defaults(blueprint: Blueprint) -> dict[bool, dict[str, Any]]:
    """The checkpoint's own settings, over its maker's advice."""
    folder = blueprint.target_source.folder
    generation = Fields.read(path := folder / "generation_config.json", optional=True)
    given = {key: generation.values[key] for key in _FROM_THE_CHECKPOINT if key in generation}
    if not generation.boolean("do_sample", True):
        given["temperature"] = 0.0
    with blaming(str(path)):
        SamplingParams(**given)
    family = Fields.read(folder / "config.json", optional=True).string("model_type", "")
    # The demo has Kimi's architecture, but is no chat model.
    chats = blueprint.tokenizer is not None and blueprint.tokenizer.has_chat_template
    advice = _MOONSHOT if family.startswith("kimi") and chats else _OPENAI
    return {thinking: settings | given for thinking, settings in advice.items()}

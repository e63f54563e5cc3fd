"""What all request bodies have in common."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields, parse_json
from kdtree_jax.server.api.reply import Reply, to_json
from kdtree_jax.server.model import ServedModel


class Section(BaseModel):
    """A JSON object whose fields are all known. A null counts as absent, and 32.0 as 32."""

    model_config = ConfigDict(strict=True, extra="forbid")

    # Fields that cannot change the output: labels, and hints that a server is free to pass over.
    IGNORED: ClassVar[set[str]] = set()
    # Fields that we lack, with the values at which each does nothing. Any other is refused.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise UserError(f"must be a JSON object, got {quote(given)}")
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name not in cls.NEUTRAL:
                kept[name] = int(value) if type(value) is float and value.is_integer() else value
            elif value not in (neutral := cls.NEUTRAL[name]):
                other = f", or set it to {to_json(neutral[0])}" if neutral else ""
                raise UserError(f"{name} is not supported; leave it out{other}")
        return kept


class Body(Section):
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        # Calling Python for each id lets other threads run, which the parser alone never does.
        fields = parse_json(data, "the body", parse_int=lambda digits: int(digits))
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise UserError(_describe(error.errors(include_url=False)[0])) from None

    @abstractmethod
    def prepare(self, model: ServedModel) -> Reply | dict[str, Any]:
        """The reply to fill from the engine, or the whole answer. It runs in a worker thread."""


def objects(name: str, items: list[Any]) -> list[Fields]:
    """For lists whose items come in many types, with fields that clients keep adding to."""
    return Fields({name: items}, "the body").sections(name)


def text_of(owner: Fields, key: str, text_types: tuple[str, ...]) -> str:
    """A content that is a string, or a list of parts."""
    if isinstance(content := owner.values.get(key), str):
        return content
    return "".join(text_part(part, text_types) for part in owner.sections(key, []))


def text_part(part: Fields, text_types: tuple[str, ...]) -> str:
    if (kind := part.string("type")) not in text_types:
        raise part.error("type", f"is {quote(kind)}, but only text is supported here, not images")
    return part.string("refusal" if kind == "refusal" else "text")


def _describe(error: Any) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    place = "".join(steps).removeprefix(".") or "the body"
    match error["type"]:
        case "missing":
            return f"{place} is required"
        case "extra_forbidden":
            return f"the field {quote(place)} is not supported; leave it out"
        case "value_error":
            return f"{place}: {error['ctx']['error']}"
    return f"{place}: {error['msg']}, got {quote(error['input'])}"

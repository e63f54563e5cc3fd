"""What all request bodies have in common."""

import hashlib
from abc import abstractmethod
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from kdtree_jax.errors import UserError, quote, require_shallow
from kdtree_jax.fields import parse_json
from kdtree_jax.server.api.json_size import require_few_values
from kdtree_jax.server.api.reply import Reply, to_json
from kdtree_jax.server.model import ServedModel


def _stop_at_the_first_bad_item(schema: Any) -> None:
    """pydantic would make an error of a kilobyte for each of a million bad items."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [value for key, value in schema.items() if key != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_the_first_bad_item(part)


class Section(BaseModel):
    """A JSON object whose fields are all known. A null counts as absent, and 32.0 as 32."""

    model_config = ConfigDict(strict=True, extra="forbid")

    # Fields that cannot change the output: labels, and hints that a server is free to pass over.
    IGNORED: ClassVar[set[str]] = set()
    # Fields that we lack, with the values at which each does nothing. Any other is refused.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def read(cls, fields: Any, *, strict: bool | None = None) -> Self:
        """With `strict` false, a value may be spelled as text, as in a query."""
        try:
            return cls.model_validate(fields, strict=strict)
        except ValidationError as error:
            raise UserError(_describe(error.errors(include_url=False)[0])) from None

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise UserError(f"must be a JSON object, got {quote(given)}")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        has_unknown = False
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name not in cls.NEUTRAL:
                if name in known or not has_unknown:  # pydantic makes an error for each unknown one
                    kept[name] = _whole_as_int(value)
                has_unknown |= name not in known
            elif value not in (neutral := cls.NEUTRAL[name]):
                other = f", or set it to {to_json(neutral[0])}" if neutral else ""
                raise UserError(f"{name} is not supported; leave it out{other}")
        return kept

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_the_first_bad_item(schema)
        return schema


class Body(Section):
    model: str | None = None

    _end_user: str = ""
    _request_ids: list[str] = []

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        require_few_values(data)
        # Calling Python for each id lets other threads run, which the parser alone never does.
        fields = parse_json(bytes(data), "the body", parse_int=lambda digits: int(digits))
        body = cls.read(fields)
        body._end_user = _end_user_of(fields)
        labels = map(fields.get, ("request_id", "rid"))
        body._request_ids = [label for label in labels if isinstance(label, str)]
        return body

    @property
    def end_user(self) -> str:
        """A digest of the labels by which the caller tells its own users apart."""
        return self._end_user

    @property
    def request_ids(self) -> list[str]:
        """What the caller has named this request, in vLLM's field or SGLang's."""
        return self._request_ids

    @abstractmethod
    def prepare(self, model: ServedModel) -> Reply | dict[str, Any] | list[Any]:
        """The reply to fill from the engine, or the whole answer. It runs in a worker thread."""


def _whole_as_int(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _end_user_of(fields: dict[str, Any]) -> str:
    """OpenAI's two labels and Anthropic's, on whichever route they come."""
    metadata = fields.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    labels = [fields.get("user"), fields.get("safety_identifier"), user_id]
    require_shallow("the end user's label", labels)
    return hashlib.sha256(to_json(labels).encode()).hexdigest()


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

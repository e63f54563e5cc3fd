"""Renders a checkpoint's own chat template, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kdtree_jax.errors import UserError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, origin: str, variables: Mapping[str, str]) -> None:
        self._origin = origin
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        # Jinja's own filter escapes HTML and takes no separators.
        environment.filters["tojson"] = _to_json
        # The names that templates written for transformers count on.
        environment.globals.update(variables, tools=None, documents=None)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_format_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{origin}, line {error.lineno}: {error.message}") from None

    def render(self, messages: Sequence[Message], **switches: bool) -> str:
        try:
            return self._template.render(messages=messages, **switches)
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise UserError(f"the chat template in {self._origin} failed: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it on instances)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def text_messages(messages: Sequence[Message]) -> list[Message]:
    """Checks a conversation, and joins each message's text parts into one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    return [_text_message(index, message) for index, message in enumerate(messages)]


def _text_message(index: int, message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UserError(f"message {index} must be a dict with a role")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if not isinstance(content, list | tuple):
        raise UserError(f"message {index} needs a string or a list of text parts as its content")
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise UserError(f"message {index} has a part that is not text; images are not supported")
    return {**message, "content": "".join(part["text"] for part in content)}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
